"""A widget that shows one page."""

import traitlets

from tracekit.present.views.assets import read_assets
from tracekit.present.views.page import Page
from tracekit.present.widgets.vega import VegaWidget


class Panel(VegaWidget):
    _esm = read_assets("views/panel.js", "widgets/vega.js", "widgets/panel.js")
    _css = read_assets("views/panel.css")
    content = traitlets.Dict({"html": "", "specs": []}).tag(sync=True)

    def show(self, page: Page) -> None:
        self.content = page.content()
