"""The KV calculator, with sliders."""

from typing import Any

import ipywidgets
import pandas as pd

from tracekit.analysis.capacity.kv_size import kv_size
from tracekit.analysis.capacity.model_config import read_model_config
from tracekit.present.charts import planning
from tracekit.present.numbers import count, size
from tracekit.present.views.page import Page
from tracekit.present.widgets.panel import Panel

_CONTEXTS = [2**power for power in range(8, 18)]
_BLOCK_SIZE = 16


def build(model: str | None) -> ipywidgets.Widget:
    layout = {"layout": {"width": "430px"}, "style": {"description_width": "130px"}}
    shape = {
        "num_hidden_layers": ipywidgets.IntSlider(32, 1, 128, description="layers", **layout),
        "num_key_value_heads": ipywidgets.IntSlider(8, 1, 128, description="KV heads", **layout),
        "head_dim": ipywidgets.IntSlider(128, 16, 576, 1, description="head size", **layout),
    }
    config = read_model_config(model) if model else None
    context = ipywidgets.SelectionSlider(options=_CONTEXTS, value=4096, description="tokens a sequence", **layout)
    memory = ipywidgets.IntSlider(40, 1, 192, description="GiB left for KV", **layout)
    dtype = ipywidgets.SelectionSlider(
        options=["fp8", "bfloat16", "float32"], value="bfloat16", description="dtype", **layout
    )
    sliders = [context, memory, dtype, *([] if config else shape.values())]
    panel = Panel()

    def redraw(_: Any = None) -> None:
        chosen = config or {"num_attention_heads": 1} | {name: slider.value for name, slider in shape.items()}
        reports = {
            tokens: kv_size(
                chosen, dtype=dtype.value, context_tokens=tokens, memory_gib=memory.value, block_size=_BLOCK_SIZE
            )
            for tokens in _CONTEXTS
        }
        panel.show(_page(reports, context.value))

    for slider in sliders:
        slider.observe(redraw, "value")
    redraw()
    return ipywidgets.VBox([ipywidgets.Box(sliders, layout={"flex_flow": "row wrap", "max_width": "900px"}), panel])


def _page(reports: dict[int, dict[str, Any]], context_tokens: int) -> Page:
    page, report = Page(), reports[context_tokens]
    page.say(
        f"{size(report['bytes_per_token'])} a token, {size(report['bytes_per_sequence'])} a sequence: "
        f"{count(report['sequences'], 'sequence')} in {report['memory_gib']} GiB.",
        css_class="tk-verdict",
    )
    if report["sequences"] > report["sequences_without_windows"]:
        page.say(f"An engine that keeps KV outside the sliding window fits {report['sequences_without_windows']:,}.")
    curve = pd.DataFrame(reports.values())[["context_tokens", "sequences"]]
    page.draw(planning.sequences_that_fit(curve.assign(is_selected=curve.context_tokens == context_tokens)))
    return page
