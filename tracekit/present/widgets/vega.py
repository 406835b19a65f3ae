"""The kernel's side of vega.js."""

from typing import Any

import anywidget

from tracekit.present.views.assets import vega_script


class VegaWidget(anywidget.AnyWidget):
    """It sends Vega when its page asks."""

    def __init__(self) -> None:
        super().__init__()
        self.on_msg(self._send_vega)

    def _send_vega(self, _: object, message: dict[str, Any], buffers: object) -> None:
        if message.get("needs") == "vega":
            self.send({"vega": vega_script()})
