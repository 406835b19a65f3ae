"""The loads and changes that predictions are scored on. They were fixed before any was run."""

from typing import Any, NamedTuple

from tracekit.experiments.scenarios import balanced
from tracekit.experiments.traffic import Traffic, blocks_for, merged
from tracekit.formats.workloads.request import Part, Workload

# Whoever changes the step model or the scoring picks a new one, so that neither has been shaped by these loads.
SEED = 14


class Case(NamedTuple):
    workload: Workload
    settings: dict[str, Any]
    changes: list[dict[str, Any]]


def cases(traffic: Traffic, length: int) -> dict[str, Case]:
    """Each load has about 25 requests for each unit of `length`."""
    pace = traffic.calibration
    assert pace.kv_bytes_per_token is not None
    slow_link = float(f"{8 * pace.kv_bytes_per_token / pace.prompt_token_ns:.2g}")
    mixed = mixed_load(traffic, length)
    chats = merged(traffic.chats(traffic.arrivals(30 * length, 7)))
    answers = merged(traffic.chats(traffic.arrivals(20 * length, 9), (50, 75)))
    num_blocks = 3 * max(map(blocks_for, answers))
    questions = merged(
        traffic.questions(traffic.arrivals(24 * length, 14), [Part("shared", traffic.tokens(5))], 1, (15, 30))
    )
    return {
        "unchunked": Case(
            mixed,
            {"chunked_prefill": False},
            [
                *({"chunked_prefill": True, "token_budget": traffic.budget(steps)} for steps in (8, 2.5, 1)),
                {"disaggregate": True},
            ],
        ),
        "chunked": Case(
            mixed,
            balanced(traffic),
            [
                {"rate": 1.5},
                {"rate": 0.7},
                {"policy": "prefill_first"},
                {"policy": "static"},
                {"max_seqs": 3},
                {"disaggregate": True, "link_gbit_per_s": slow_link},
            ],
        ),
        "four slots": Case(chats, {**balanced(traffic), "max_seqs": 4}, [{"max_seqs": 6}, {"max_seqs": 16}]),
        "small pool": Case(
            answers,
            {**balanced(traffic), "num_blocks": num_blocks},
            [{"num_blocks": num_blocks * 3 // 2}, {"num_blocks": 4 * num_blocks}],
        ),
        "shared prefix": Case(questions, balanced(traffic), [{"prefix_caching": False}]),
    }


def mixed_load(traffic: Traffic, length: int = 1) -> Workload:
    """Streaming chats, and now and then a prompt worth fifteen decode steps."""
    return merged(
        traffic.chats(traffic.arrivals(25 * length, 13)),
        traffic.documents(traffic.arrivals(5 * length, 60, 25), 15, (8, 16)),
    )
