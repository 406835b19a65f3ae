"""ClickHouse's own engine, from chdb, behind a little of its HTTP interface. Run it with a Python that has chdb."""

import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

from chdb.session import Session


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0))).decode()
        query = dict(parse_qsl(urlsplit(self.path).query)).get("query", "") + body
        status, answer = 404, b"There is no handle"
        if urlsplit(self.path).path == "/":
            try:
                result = session.query(query, "JSONEachRow" if query.endswith("JSONEachRow") else "TabSeparated")
                status, answer = 200, result.bytes() if result is not None else b""
            except RuntimeError as error:
                status, answer = 400, str(error).encode()
        self.send_response(status)
        self.send_header("content-length", len(answer))
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_POST

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    session = Session(sys.argv[2])
    HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
