// Loads a timeline in Perfetto's own trace processor, as its UI ships it, and prints the text that a query gives.
// Usage: node perfetto_query.js UI_FOLDER TIMELINE SQL
const fs = require("fs");
const path = require("path");
const vm = require("vm");

const [folder, timeline, sql] = process.argv.slice(2);
const APPEND = 1, FINALIZE = 2, QUERY = 3;

const varint = (n) => (n < 128 ? [n] : [(n % 128) + 128, ...varint(Math.floor(n / 128))]);
const field = (number, bytes) => Buffer.concat([Buffer.from([...varint(number * 8 + 2), ...varint(bytes.length)]), bytes]);

// The engine expects to be a web worker that fetches its wasm.
class XMLHttpRequest {
  open(_, name) { this.response = fs.readFileSync(path.join(folder, name)); }
  send() {}
}
const worker = { XMLHttpRequest, Uint8Array, TextDecoder, performance, setTimeout, crypto: require("crypto").webcrypto };
Object.assign(worker, { self: worker, WorkerGlobalScope: class {}, location: { href: "" }, console: new console.Console(process.stderr) });
vm.runInNewContext(fs.readFileSync(path.join(folder, "engine_bundle.js"), "utf8"), worker);

const replies = [];
const port = { postMessage: (bytes) => replies.push(Buffer.from(bytes)) };
let sequence = 0;
const call = (method, ...rest) =>
  port.onmessage({ data: field(1, Buffer.concat([Buffer.from([8, sequence++, 16, method]), ...rest])) });

setTimeout(() => {
  worker.onmessage({ data: port });
  call(APPEND, field(101, fs.readFileSync(timeline)));
  call(FINALIZE);
  call(QUERY, field(103, field(1, Buffer.from(`SELECT char(2, 2) || (${sql}) || char(3, 3)`))));
  const all = Buffer.concat(replies).toString();
  const found = all.match(/\x02\x02(\{.*\})\x03\x03/s);
  console.log(found ? found[1] : all);
  process.exitCode = found ? 0 : 1;
});
