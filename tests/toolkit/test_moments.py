import time
from datetime import UTC, datetime, timedelta
from datetime import time as time_of_day

import pytest

from tracekit import TracekitError
from tracekit.analysis.moments import Extent, moment_ns
from tracekit.present.clock import clock_time

S = 10**9
START_NS = 1_790_000_000 * S  # 2026-09-21 14:13:20 UTC
HOUR = Extent(START_NS, START_NS + 3600 * S)


@pytest.fixture
def zone():
    with pytest.MonkeyPatch.context() as patch:

        def use(name):
            patch.setenv("TZ", name)
            time.tzset()

        yield use
    time.tzset()


PARIS = "CET-1CEST,M3.5.0,M10.5.0/3"


@pytest.mark.parametrize(
    ("moment", "offset_s"),
    [
        ("16:15", 100),
        ("16:15:00.5 CEST", 100.5),
        ("14:15 UTC", 100),
        ("7:15-07:00", 100),
        ("16:00", -800),
        ("2026-09-21T14:15:00Z", 100),
        ("2026-09-21 16:15", 100),
        ("20260921T141500Z", 100),
        ("1790000100.25", 100.25),
        (1_790_000_100_000, 100),
        (START_NS + S, 1),
        ("90", 90),
        (0.5, 0.5),
        ("15m", 2700),
        ("1h30s", -30),
        (timedelta(minutes=1), 3540),
        (datetime(2026, 9, 21, 16, 15), 100),
        (datetime(2026, 9, 21, 14, 15, tzinfo=UTC), 100),
        (time_of_day(16, 15), 100),
    ],
)
def test_each_form_of_a_time(zone, moment, offset_s):
    zone(PARIS)
    assert moment_ns(moment, HOUR) == START_NS + round(offset_s * S)


@pytest.mark.parametrize("name", ["UTC0", PARIS, "<-03>3", "<+0545>-5:45"])
def test_what_is_printed_is_read_back(zone, name):
    zone(name)
    at_ns = START_NS + 61_234_000_000
    printed = clock_time(at_ns)
    assert moment_ns(printed, HOUR) == moment_ns(printed.partition(" ")[2], HOUR) == at_ns


def test_a_time_of_day_finds_its_day_unless_the_trace_holds_it_twice(zone):
    zone("UTC0")
    assert moment_ns("00:13:20", Extent(START_NS, START_NS + 12 * 3600 * S)) == START_NS + 10 * 3600 * S
    with pytest.raises(TracekitError, match=r"more than once: write '2026-09-21 15:00:00\.000 UTC' or '2026-09-22 15"):
        moment_ns("15:00", Extent(START_NS, START_NS + 26 * 3600 * S))


def test_the_hour_that_comes_twice_needs_its_zone(zone):
    zone(PARIS)
    midnight_ns = int(datetime(2026, 10, 25, tzinfo=UTC).timestamp()) * S
    night = Extent(midnight_ns, midnight_ns + 7200 * S)
    with pytest.raises(TracekitError, match="more than once"):
        moment_ns("02:30", night)
    assert moment_ns("02:30 CET", night) - moment_ns("02:30 CEST", night) == 3600 * S


@pytest.mark.parametrize(
    ("moment", "cause"),
    [
        *((text, "cannot read") for text in ("", "soon", "25:00", "2026-13-01", "1e400", float("nan"), True, [1])),
        ("14:15 PDT", "PDT is not this machine's time zone"),
        ("14:15 Europe/Nowhere", "no time zone"),
    ],
)
def test_what_is_no_time(zone, moment, cause):
    zone("UTC0")
    with pytest.raises(TracekitError, match=cause):
        moment_ns(moment, HOUR)
