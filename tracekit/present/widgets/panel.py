"""A widget that shows one page."""

from typing import Any

import anywidget
import traitlets

from tracekit.present.views.assets import read_assets, vega_script
from tracekit.present.views.page import Page


class Panel(anywidget.AnyWidget):
    _esm = read_assets("views/panel.js", "widgets/vega.js", "widgets/panel.js")
    _css = read_assets("views/panel.css")
    content = traitlets.Dict({"html": "", "specs": []}).tag(sync=True)

    def __init__(self) -> None:
        super().__init__()
        self.on_msg(self._receive)

    def show(self, page: Page) -> None:
        self.content = page.content()

    def _receive(self, _: object, message: dict[str, Any], buffers: object) -> None:
        if message.get("needs") == "vega":
            self.send({"vega": vega_script()})
