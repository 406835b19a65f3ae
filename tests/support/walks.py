"""What a walk shows, read from its widgets. A click is the message that the browser would send."""

import html
import re
from typing import NamedTuple

import anywidget
import ipywidgets

VIEW_NAMES = ["request", "cohorts", "load", "streams", "kv", "pools", "time", "capacity", "roofline", "compare"]


class Shown(NamedTuple):
    html: str
    specs: list

    @property
    def words(self):
        return " ".join(html.unescape(re.sub(r"<pre>.*?</pre>|<[^>]+>", " ", self.html, flags=re.DOTALL)).split())

    @property
    def marks(self):
        return [mark for spec in self.specs for rows in spec["datasets"].values() for mark in rows]


def _first(kind, widget):
    if isinstance(widget, kind):
        return widget
    return next(filter(None, (_first(kind, child) for child in getattr(widget, "children", ()))), None)


def click(walk, action):
    _first(anywidget.AnyWidget, walk.widget)._handle_custom_msg({"action": action}, [])


def open_view(walk, name):
    sections = _first(ipywidgets.Accordion, walk.widget)
    sections.selected_index = VIEW_NAMES.index(name)
    content = _first(anywidget.AnyWidget, sections.children[sections.selected_index]).content
    return Shown(content["html"], content["specs"])


def open_every_view(walk):
    num_views = len(_first(ipywidgets.Accordion, walk.widget).children)
    return {VIEW_NAMES[index]: open_view(walk, VIEW_NAMES[index]) for index in range(num_views)}
