"""The page for metrics or a log: their diagnosis, and the readings behind it."""

import numpy as np
import pandas as pd
from markupsafe import Markup

from tracekit.diagnosis.series.charges import whole_period
from tracekit.diagnosis.series.fleet import Account, Fleet
from tracekit.model.series import Gauge
from tracekit.present.charts import timeline
from tracekit.present.charts.style import Domain
from tracekit.present.results import Diagnosis
from tracekit.present.views.answer import show_answer
from tracekit.present.views.markup import badge, element, in_words, table
from tracekit.present.views.page import Page

_BINS, _MOST_INSTANCES = 360, 6


def series_page(heading: Markup, fleet: Fleet, diagnosis: Diagnosis) -> Page:
    page = Page([heading])
    show_answer(page, diagnosis)
    period = whole_period(fleet)
    domain = Domain(0, (period.end_ns - period.start_ns) / 1e9, period.start_ns) if period else None
    accounts = {account.series.instance: account for account in fleet.accounts}
    for instance in diagnosis.instances[:_MOST_INSTANCES]:
        page.add(element("h4", f"Readings of {instance['name']}"))
        if (account := accounts[instance["instance"]]).books.is_sampled:
            page.draw(timeline.gauges(_readings(account, domain), domain))
        else:
            page.say_empty("Its gauges were read too seldom to draw. `tracekit scrape` reads them every second.")
    if len(accounts) > _MOST_INSTANCES:
        page.say(f"These {_MOST_INSTANCES} lost most. For another, use --instance.", css_class="tk-hint")
    page.add(element("h4", "What was checked"))
    page.add(
        table(["", "", ""], ((c.name, badge(c.outcome), in_words(c.summary)) for c in diagnosis.checks), left=(0, 1, 2))
    )
    return page


def _readings(account: Account, domain: Domain | None) -> pd.DataFrame:
    """Where several fall within a pixel or two, the one with the longest queue."""
    series = account.series
    at = (
        (series.end_ns - domain.origin_ns) / 1e9 if domain and series.end_ns is not None else np.arange(len(series)) + 1
    )
    columns = {str(gauge): series[gauge] for gauge in (Gauge.RUNNING, Gauge.WAITING, Gauge.KV_SHARE)}
    readings = pd.DataFrame({"at": at, **columns})[account.selected].reset_index(drop=True)
    bins = readings.index * _BINS // len(readings)
    return readings.loc[readings.waiting.fillna(0).groupby(bins).idxmax()]
