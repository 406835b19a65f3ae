"""Reading /metrics pages as people save them."""

import gzip

import pytest

import tracekit
from tests.support.monitored import write_pages


def page(tokens, *, start_s=1.7e9, labels='engine="0",model_name="m"', waiting=0):
    return f"""# HELP vllm:generation_tokens_total Tokens.
# TYPE vllm:generation_tokens_total counter
vllm:generation_tokens_total{{{labels}}} {tokens}
vllm:prompt_tokens_total{{{labels}}} {2 * tokens}
vllm:num_requests_running{{{labels}}} 1
vllm:num_requests_waiting{{{labels}}} {waiting}
process_start_time_seconds {start_s}
"""


def gains(path):
    table = tracekit.open(path).sql("SELECT instance, list(output_tokens ORDER BY end_ns) FROM series GROUP BY 1")
    return {instance: sorted(tokens) for instance, tokens in table.values}


def problems(path):
    return " ".join(tracekit.open(path).diagnose().problems)


@pytest.mark.parametrize(
    "names",
    [("1", "2", "10"), ("before.txt", "during.txt", "after.txt"), ("page-09.prom", "page-10.prom", "page-11.prom")],
)
def test_pages_are_read_in_the_order_that_their_names_mean(tmp_path, names):
    folder = write_pages(tmp_path / "gpu", dict(zip(names, map(page, (100, 110, 135)), strict=True)))
    assert (gains(folder), problems(folder)) == ({"gpu": [10, 25]}, "")


@pytest.mark.parametrize(
    "pages",
    [
        {"1790000000.prom": page(100), "1790000020.prom": page(300)},
        {"m-2026-09-21T14-13-20Z.txt": page(100), "m-2026-09-21T14-13-40Z.txt": page(300)},
        {"all.txt": f"1790000000\n{page(100)}# 2026-09-21T16:13:40+02:00\n{page(300)}"},
    ],
)
def test_times_come_from_names_or_from_lines_between_pages(tmp_path, pages):
    diagnosis = tracekit.open(write_pages(tmp_path, pages)).diagnose()
    assert (diagnosis.metrics["output_tokens_per_s"], diagnosis.instances[0]["start_ns"]) == (10, 1790000000 * 10**9)


def test_without_times_there_is_no_rate_and_no_window(tmp_path, cli):
    (tmp_path / "joined").write_text(page(100) + page(300))
    assert gains(tmp_path / "joined") == {tmp_path.name: [200]}
    assert tracekit.open(tmp_path).diagnose().metrics["output_tokens_per_s"] is None
    for command in (("diagnose", "--since", "5m"), ("incidents",)):
        assert "has no clock times" in cli(*command, tmp_path).err


def test_a_restart_counts_from_zero_even_if_the_counters_have_outgrown_the_old_ones(tmp_path):
    pages = [page(100), page(150), page(20, start_s=1.8e9), page(400, start_s=1.9e9)]
    folder = write_pages(tmp_path / "gpu", {str(number): text for number, text in enumerate(pages)})
    assert gains(folder) == {"gpu": [20, 50, 400]}
    assert "gpu restarted between 1 and 2" in problems(folder)
    assert "out of order" in problems(write_pages(tmp_path / "swapped", {"1": page(150), "2": page(100)}))


def test_a_page_that_is_cut_off_is_no_restart(tmp_path):
    cut = page(1500).partition("3000")[0] + "3"
    folder = write_pages(
        tmp_path / "gpu", {"1": page(1000), "2": cut, "3": page(1700) + "vllm:num_requests_running{ 1\n"}
    )
    assert tracekit.open(folder).sql("SELECT sum(output_tokens), sum(input_tokens) FROM series").values.tolist() == [
        [700, 1400]
    ]
    assert (
        problems(folder)
        == "Line 8 of 3 cannot be read as a sample. 2 lacks metrics that other pages have: is it cut off?"
    )


def test_each_target_is_an_instance(tmp_path):
    for name, last in (("a", 110), ("b", 120)):
        write_pages(tmp_path / "folders" / name, {"1": page(100), "2": page(last)})
        write_pages(tmp_path / "names", {f"{name}-1": page(100, start_s=last), f"{name}-2": page(last, start_s=last)})
        labels = f'instance="{name}",pod="p\\"}} 1"'
        write_pages(tmp_path / "labels", {f"{name}.prom": page(100, labels=labels) + page(last, labels=labels)})
    for folder in ("folders", "names", "labels"):
        assert gains(tmp_path / folder) == {"a": [10], "b": [20]}
    assert len(tracekit.open(tmp_path / "labels").select(where={"pod": 'p"} 1'}).diagnose().instances) == 2

    def engines(*tokens):
        return "".join(page(n, labels=f'engine="{e}"').partition("process")[0] for e, n in enumerate(tokens))

    assert gains(write_pages(tmp_path / "dp", {"1": engines(5, 5), "2": engines(6, 9)})) == {"dp/0": [1], "dp/1": [4]}


def test_sglang_s_copies_are_counted_once_and_its_late_counters_from_zero(tmp_path):
    def sglang(extra=""):
        ranks = (f'tp_rank="{rank}",priority="{priority}"' for rank in (0, 1) for priority in ("", "5"))
        return (
            "".join(f"sglang:num_running_reqs{{{labels}}} 7\nsglang:num_queue_reqs{{{labels}}} 3\n" for labels in ranks)
            + extra
        )

    counted = 'sglang:generation_tokens_total{is_streaming="true"} 40\n'
    counted += 'sglang_generation_tokens_total{is_streaming="false"} 2\n'
    trace = tracekit.open(write_pages(tmp_path, {"1": sglang(), "2": sglang(counted)}))
    assert trace.sql("SELECT running, waiting, output_tokens, preemptions FROM series").values.tolist() == [
        [7, 3, 42, 0]
    ]
    assert trace.run == "sglang"


def test_llama_cpp_s_pages_give_the_wait_without_any_times(tmp_path):
    """Two slots serve for 2 s between pages, so those are a second apart."""

    def llama(number):
        counters = {"tokens_predicted_seconds_total": 2 * number, "prompt_seconds_total": 0}
        values = {"requests_processing": 2, "requests_deferred": 6, "tokens_predicted_total": 40 * number, **counters}
        return "".join(f"llamacpp:{name} {value}\n" for name, value in values.items())

    (finding,) = tracekit.open(write_pages(tmp_path, {str(n): llama(n) for n in range(11)})).diagnose().findings
    assert (finding.cause, finding.cost_ns) == ("queueing", 60 * 10**9)
    assert "Raise --parallel, which seems to be 2" in finding.advice


def test_compression_encodings_and_line_ends_change_nothing(tmp_path):
    (tmp_path / "1.prom.gz").write_bytes(gzip.compress(page(100).encode()))
    (tmp_path / "2.prom").write_bytes(f"HTTP/1.1 200 OK\n\n{page(130)}".replace("\n", "\r\n").encode("utf-16"))
    (tmp_path / "notes.txt").write_text("after the deploy")
    assert gains(tmp_path) == {tmp_path.name: [30]}


def test_what_needs_spans_says_so_and_how_to_get_them(tmp_path, cli):
    folder = write_pages(tmp_path / "pages", {"1": page(100), "2": page(130)})
    for command, *flags in (
        ["requests"],
        ["blame"],
        ["whatif"],
        ["capacity"],
    ):
        refusal = cli(command, folder, *flags)
        assert (refusal.code, "needs spans" in refusal.err, "--scheduler-cls" in refusal.err) == (2, True, True)
    assert "only spans can be stored" in cli("ingest", folder, "--db", tmp_path / "store.duckdb").err
    assert "has no instance, pod or host 'x'; it has pages" in cli("diagnose", folder, "--instance", "x").err
    (tmp_path / "node.prom").write_text("# TYPE node_load1 gauge\nnode_load1 0.5\n")
    assert "has no metric of vLLM, SGLang, llama.cpp or tracekit" in cli("diagnose", tmp_path / "node.prom").err


def test_pages_of_several_servers_are_never_subtracted(tmp_path, cli):
    def bare(tokens, **labels):
        return page(tokens, **labels).partition("process")[0]

    assert gains(write_pages(tmp_path / "pods", {"pod-a": bare(10), "pod-b": bare(30)})) == {
        "pod-a": [10],
        "pod-b": [30],
    }
    balanced = write_pages(tmp_path / "lb", {str(n): bare(n + 1000 * (n % 2)) for n in range(10)})
    assert "through a load balancer" in cli("diagnose", balanced).err
    for name in "ab":
        write_pages(tmp_path / "fleet" / name / "metrics", {"1": bare(1), "2": bare(3)})
    assert gains(tmp_path / "fleet" / "*" / "metrics" / "*") == {"a-metrics": [2], "b-metrics": [2]}
    jobs = {f"{job}{n}": bare(n, labels=f'instance="x",job="{job}"') for job in "ab" for n in (1, 5)}
    assert gains(write_pages(tmp_path / "jobs", jobs)) == {"x": [4]}
    assert "Several jobs scrape one server" in problems(tmp_path / "jobs")


def test_each_of_sglang_s_data_parallel_ranks_is_an_instance(tmp_path):
    def sglang(tokens):
        running = (
            f'sglang:num_running_reqs{{dp_rank="{tp // 2}",tp_rank="{tp}"}} {30 if tp < 2 else 10}\n' for tp in range(4)
        )
        return "".join(running) + f"sglang:generation_tokens_total {tokens}\n"

    trace = tracekit.open(write_pages(tmp_path / "s", {"1": sglang(0), "2": sglang(400)}))
    table = trace.sql("SELECT instance, running, round(output_tokens) FROM series ORDER BY 1")
    assert table.values.tolist() == [["s/0", 30, 300], ["s/1", 10, 100]]
