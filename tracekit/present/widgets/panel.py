"""The one custom widget: it shows a page, and reports clicks and brushes."""

from collections.abc import Callable
from typing import Any

import anywidget
import traitlets

from tracekit.present.views.assets import read_asset, vega_script
from tracekit.present.views.page import Page


class Panel(anywidget.AnyWidget):
    _esm = read_asset("tracekit.present.views", "panel.js") + read_asset("tracekit.present.widgets", "widget.js")
    _css = read_asset("tracekit.present.views", "panel.css")
    content = traitlets.Dict({"html": "", "specs": []}).tag(sync=True)

    def __init__(self, on_action: Callable[[str], None] = lambda _: None) -> None:
        super().__init__()
        self.page = Page()
        self._on_action = on_action
        self.on_msg(self._receive)

    def show(self, page: Page) -> None:
        self.page = page
        self.content = page.content()

    def reveal(self, selector: str) -> None:
        """Scroll to a part of the page, once it is drawn."""
        self.send({"reveal": selector})

    def _receive(self, _: object, message: dict[str, Any], buffers: object) -> None:
        if message.get("needs") == "vega":
            self.send({"vega": vega_script()})
        elif "action" in message:
            self._on_action(message["action"])
