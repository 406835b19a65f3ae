"""What a walk shows, read from its widgets. It is asked as the browser would ask it."""

import html
import re
import uuid
from typing import NamedTuple
from unittest import mock

VIEW_NAMES = ["cohorts", "load", "streams", "kv", "pools", "time", "capacity", "roofline", "compare"]


class Shown(NamedTuple):
    html: str
    specs: list

    @property
    def words(self):
        return " ".join(html.unescape(re.sub(r"<pre>.*?</pre>|<[^>]+>", " ", self.html, flags=re.DOTALL)).split())

    @property
    def marks(self):
        return [mark for spec in self.specs for rows in spec["datasets"].values() for mark in rows]


def screen_of(walk):
    return walk.widget.children[1]


def ask(walk, question, *details):
    screen, replies = screen_of(walk), []
    with mock.patch.object(screen, "send", replies.append):
        screen._handle_custom_msg({"id": uuid.uuid4().hex, "question": question, "details": details}, [])
    assert "error" not in replies[0], replies[0]["error"]
    return replies[0]["answer"]


def pick(walk, **picks):
    """As scripts/picks.js names them. A window is in milliseconds."""
    screen_of(walk).picks = {**screen_of(walk).picks, **picks}


def open_view(walk, name):
    pick(walk, view=name)
    return Shown(**ask(walk, "view", screen_of(walk).picks))


def open_every_view(walk):
    """But the request's, which only a browser draws."""
    names = re.findall(r'data-view="(\w+)"', screen_of(walk).content["html"])
    return {name: open_view(walk, name) for name in names if name != "request"}
