"""A prediction beside its measured run, and a sweep."""

import pandas as pd

from tracekit.prediction.goodput import ATTAINMENT
from tracekit.prediction.headlines import HEADLINES, figure
from tracekit.prediction.settings import spelled
from tracekit.prediction.sweep import Sweep, configuration, goodput_rows, verdict
from tracekit.prediction.whatif import Prediction
from tracekit.present.charts import prediction as charts
from tracekit.present.numbers import amount
from tracekit.present.predictions import prediction_rows
from tracekit.present.views.markup import bullets, element, table
from tracekit.present.views.page import Page


def prediction_page(prediction: Prediction) -> Page:
    page = Page()
    page.say(element("b", f"Predicted, not measured: {spelled(prediction.settings) or 'no change'}"))
    page.add(bullets(prediction.warnings))
    sides = {
        "measured": prediction.measured,
        "replayed, unchanged": prediction.replayed,
        "predicted": prediction.metrics,
    }
    bars = [
        {
            "metric": label,
            "side": side,
            "value": number,
            "text": amount(name, number),
            "is_estimate": side != "measured",
        }
        for name, label in HEADLINES.items()
        for side, metrics in sides.items()
        if (number := figure(metrics, name))
    ]
    page.draw(charts.beside_measured(pd.DataFrame(bars)))
    page.add(
        table(["", "measured", "replay's error", "predicted", "range", ""], prediction_rows(prediction), left=(0, 5))
    )
    return page


def sweep_page(sweep: Sweep) -> Page:
    page = Page()
    page.say(element("b", verdict(sweep)))
    varied = [name for name in sweep.points[0].settings if len({p.settings[name] for p in sweep.points}) > 1]
    points = pd.DataFrame(
        {
            "label": spelled({name: point.settings[name] for name in varied}),
            "configuration": spelled({n: s for n, s in configuration(point).items() if n in varied}) or "all",
            "ttft_ms": figure(point.metrics, "ttft_p99_ms"),
            "itl_ms": figure(point.metrics, "itl_p99_ms"),
            "per_device": (point.requests_per_s or 0) / point.devices,
            "load": f"{(point.requests_per_s or 0) / point.devices:.2g}",
            "attainment": point.attainment,
            "is_on_frontier": point.is_on_frontier,
        }
        for point in sweep.points
    )
    varies_rate = points.groupby("configuration").load.nunique().max() > 1
    if sweep.targets_ms and varies_rate:
        page.draw(charts.attainment(points, ATTAINMENT, is_predicted=sweep.predicted))
    if sweep.goodput:
        page.add(table(["settings", "goodput, requests/s per device"], goodput_rows(sweep)))
    if (timed := points.dropna(subset=["ttft_ms", "itl_ms"])).empty:
        page.say_empty("No run has both a first token and a gap between tokens.")
    else:
        chart = charts.tails_by_rate if varies_rate else charts.frontier
        page.draw(chart(timed, sweep.targets_ms, is_predicted=sweep.predicted))
    page.add(bullets(sweep.warnings))
    return page
