"""Sliders that move a prediction beside the measured run."""

from typing import Any

import ipywidgets

from tracekit.errors import TracekitError
from tracekit.prediction.outcome import DEFAULT_LINK_GBIT_PER_S
from tracekit.prediction.whatif import Predictor
from tracekit.present.views.page import Page
from tracekit.present.views.prediction import prediction_page
from tracekit.present.widgets.panel import Panel

_LOOK = {"style": {"description_width": "110px"}, "layout": {"width": "360px"}}


def build(predictor: Predictor) -> ipywidgets.VBox:
    deployment = predictor.incident.deployments[0]
    first, last = deployment.limits[0], deployment.limits[-1]
    link = float(f"{deployment.link_gbit_per_s or DEFAULT_LINK_GBIT_PER_S:.2g}")
    policies = ["decode_first", "prefill_first", "static"]
    controls = {
        "token_budget": _slider(first.token_budget, [2**power for power in range(3, 15)]),
        "max_seqs": _slider(last.max_seqs, [2**power for power in range(11)]),
        "num_blocks": _slider(last.num_blocks, [max(round(last.num_blocks * 2 ** (n / 2)), 1) for n in range(-14, 7)]),
        "rate": _slider(1, [0.25, 0.5, 0.75, 1.25, 1.5, 2, 3, 4, 6, 8]),
        "policy": ipywidgets.Dropdown(options=policies, value=first.policy, **_LOOK),
        "link_gbit_per_s": _slider(link, [0.1, 0.3, 1, 3, 10, 25, 100, 400]),
        "chunked_prefill": ipywidgets.Checkbox(first.chunked_prefill, **_LOOK),
        "prefix_caching": ipywidgets.Checkbox(first.prefix_caching, **_LOOK),
        "disaggregate": ipywidgets.Checkbox(first is not last, **_LOOK),
    }
    recorded, panel = {name: control.value for name, control in controls.items()}, Panel()

    def show(_: object = None) -> None:
        controls["link_gbit_per_s"].disabled = not controls["disaggregate"].value
        changed = {n: c.value for n, c in controls.items() if c.value != recorded[n] and not c.disabled}
        try:
            page = prediction_page(predictor.predict(changed))
        except TracekitError as error:
            page = Page()
            page.say_empty(f"No prediction: {error}.")
        panel.show(page)

    for name, control in controls.items():
        control.description = name
        control.observe(show, "value")
    show()
    return ipywidgets.VBox([ipywidgets.HBox(list(controls.values()), layout={"flex_flow": "row wrap"}), panel])


def _slider(recorded: float, others: list[Any]) -> ipywidgets.SelectionSlider:
    return ipywidgets.SelectionSlider(
        options=sorted({recorded, *others}), value=recorded, continuous_update=False, **_LOOK
    )
