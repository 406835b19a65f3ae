import pytest

from instrumented_engine.telemetry import prefix_history
from instrumented_engine.telemetry.prefix_history import CacheVerdict, PrefixHistory

SHARED = list(range(1000, 1200))


def history(prefix_caching=True):
    seen = PrefixHistory(block_size=16, prefix_caching=prefix_caching)
    seen.remember(7, [1, 2, 3, 4, *SHARED], None)
    return seen


@pytest.mark.parametrize(
    ("prompt", "salt", "cached", "verdict"),
    [
        ([1, 2, 3, 4, *SHARED, 9], None, 192, CacheVerdict("none", 0, 7, 204, None)),
        ([1, 2, 3, 4, *SHARED, 9], None, 64, CacheVerdict("evicted", 128, 7, 204, None)),
        ([1, 2, 3, 4, *SHARED, 9], "tenant", 0, CacheVerdict("salt", 192, None, 0, None)),
        ([1, 2, 8, 4, *SHARED], None, 0, CacheVerdict("diverged", 192, 7, 2, 2)),
        ([1, 2, 8, 8, 8, 8, 8, *SHARED], None, 0, CacheVerdict("diverged", 192, 7, 2, 2)),
        ([1, 2, 3, 4, *range(50, 90)], None, 0, CacheVerdict("short", 4, 7, 4, None)),
        (list(range(50, 90)), None, 0, CacheVerdict("cold", 0, None, 0, None)),
        # What is shared is too small a part, and too late, to call the rest an edit.
        ([*range(5000, 5500), *SHARED[:40]], None, 0, CacheVerdict("cold", 0, None, 0, None)),
    ],
)
def test_miss_reasons(prompt, salt, cached, verdict):
    assert history().explain(prompt, salt, cached) == verdict


def test_a_disabled_cache_reports_what_it_would_have_saved():
    verdict = history(prefix_caching=False).explain([1, 2, 3, 4, *SHARED], None, 0)
    assert verdict[:2] == ("disabled", 192)


def test_old_prompts_are_forgotten(monkeypatch):
    monkeypatch.setattr(prefix_history, "_CAPACITY_TOKENS", 300)
    seen = history()
    seen.remember(8, list(range(3000, 3200)), None)
    assert seen.explain([1, 2, 3, 4, *SHARED], None, 0).miss_reason == "cold"
    assert seen.explain(list(range(3000, 3200)), None, 0).miss_reason == "evicted"
