import json

import pytest

import tracekit
from benchmarks.simulation import Costs, Simulation, make_limits
from tests.support.paper import one_stall
from tracekit.experiments.traffic import Traffic, merged

PUBLISHED = {
    "AzureLLMInferenceTrace_code.csv": "8819 3435.948056 2.5667 18059974 245896 5256.18 71.57 1469 5187.6 7436 3 7437 "
    "13 55 251.46 6 1899 0 8819 217.169",
    "AzureLLMInferenceTrace_conv.csv": "19366 3501.721937 5.5304 22361870 4088665 6385.96 1167.62 1020 2734.5 4142 2 "
    "14050 129 424 601 7 1000 0 19366 4.315",
    "mooncake_conversation_trace_first3000.jsonl": "3000 987.000 3.0395 40550180 1048832 41084.28 1062.65 7993 29311.7 "
    "94766.27 891 123192 361.5 606 1079.1 1 2000 21 330 3.001 80619 55287 12964863",
    "mooncake_synthetic_trace.jsonl": "3993 1022.025 3.9069 61194628 595432 59875.86 582.60 11587 38611.2 66456.16 13 "
    "191378 69 389 768.08 1 893 4 3982 2.119 121877 43924 39852661",
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_reference_figures_of_public_workloads(shared_data, cli, name):
    report = cli("capacity", shared_data / "workloads" / name, "--json").json
    inputs, outputs, reuse = report["input_tokens"], report["output_tokens"], report["prefix_reuse"]
    figures = [
        *(report[key] for key in ("requests", "duration_s", "requests_per_s")),
        *(inputs["total"], outputs["total"], report["input_tokens_per_s"], report["output_tokens_per_s"]),
        *(side[key] for side in (inputs, outputs) for key in ("p50", "p90", "p99", "min", "max")),
        *(report[key] for key in ("one_token_requests", "distinct_arrivals", "longest_arrival_gap_s")),
        *(reuse[key] for key in ("blocks", "distinct_blocks", "reusable_tokens") if reuse),
    ]
    expected = PUBLISHED[name].split()
    shown = [f"{figure:.{len(text.partition('.')[2])}f}" for figure, text in zip(figures, expected, strict=True)]
    assert shown == expected


def test_a_small_workload_on_paper(tmp_path, cli):
    rows = [(0, 600, 10, [1, 2]), (500, 700, 1, [1, 3]), (2000, 700, 19, [1, 3])]
    keys = ("timestamp", "input_length", "output_length", "hash_ids")
    (tmp_path / "w.jsonl").write_text("\n".join(json.dumps(dict(zip(keys, row, strict=True))) for row in rows))
    report = cli("capacity", tmp_path / "w.jsonl", "--json").json
    assert (report["input_tokens_per_s"], report["output_tokens_per_s"]) == (1000, 15)
    assert report["prefix_reuse"]["reusable_tokens"] == 512 + 700
    assert sum(window["requests_per_s"] for window in report["windows"]) * report["window_s"] == pytest.approx(3)


def test_the_length_of_untokenized_text_is_unknown(tmp_path, cli):
    (tmp_path / "w.jsonl").write_text('{"prompt": "hello"}')
    report = cli("capacity", tmp_path / "w.jsonl", "--json").json
    assert report["input_tokens"] is report["output_tokens_per_s"] is None
    assert "unknown" in cli("capacity", tmp_path / "w.jsonl").out


def test_headroom_recovers_the_true_costs(tmp_path):
    traffic = Traffic(Costs().calibration(), seed=0)
    workload = merged(traffic.chats(traffic.arrivals(60, 5)))
    report = tracekit.open(Simulation(make_limits()).run(workload).write(tmp_path / "t.jsonl")).capacity()
    headroom, batch = report["headroom"], report["peak_decodes"]
    assert headroom["prefill"]["top_tokens_per_s"] == pytest.approx(10_000, rel=0.05)
    assert headroom["decode"]["top_tokens_per_s"] == pytest.approx(batch * 100 / (1 + 0.021 * batch), rel=0.05)
    assert report["roofline"] == []
    assert "device peaks" in report["cannot_tell"][0]


def test_the_roofline_on_paper(tmp_path):
    paper = one_stall()
    paper.resource |= {
        "tracekit.device.peak_flops": 2e12,
        "tracekit.device.peak_bytes_per_s": 2.5e11,
        "tracekit.model.parameters": 10**9,
        "tracekit.model.weight_bytes": 2 * 10**9,
        "tracekit.model.kv_bytes_per_token": 0,
    }
    kinds = {kind["kind"]: kind for kind in tracekit.open(paper.write(tmp_path / "t.jsonl")).capacity()["roofline"]}
    assert (kinds["decode"]["nearer_roof"], kinds["decode"]["bandwidth_share"]) == ("bandwidth", pytest.approx(0.8))
    assert (kinds["mixed"]["nearer_roof"], kinds["mixed"]["compute_share"]) == ("compute", pytest.approx(0.91))
