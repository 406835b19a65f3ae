import json
import os.path
from collections import Counter

import pytest

from benchmarks.simulation import Costs
from tracekit import TracekitError
from tracekit.experiments.scenarios import SCENARIOS
from tracekit.experiments.tenants import with_burst, with_tenants, with_turns
from tracekit.experiments.traffic import Traffic
from tracekit.formats.workloads.files import read_workload
from tracekit.formats.workloads.jsonl_layout import write_workload
from tracekit.formats.workloads.request import reshape, synthetic_prompt

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = f"{HEADER}2024-05-10 09:00:00.0000001,1200,44\n2024-05-10 09:00:01.5000003,30,7"


@pytest.fixture
def read(tmp_path):
    def from_text(text, encoding="utf-8"):
        rows = text if isinstance(text, str) else "\n".join(map(json.dumps, text))
        (tmp_path / "workload").write_bytes(rows.encode(encoding))
        return read_workload(tmp_path / "workload")

    return from_text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (AZURE, "utf-8"),
        (AZURE.replace("\n", "\r\n"), "utf-8-sig"),
        (AZURE.replace(",", ";").replace(".", ","), "utf-16"),
        ("Export of May\n\n" + AZURE.lower() + "\n,,\n", "utf-8"),
        (AZURE.replace("1200", '"1,200"').replace("2024-05-10 ", "2024/05/10 "), "utf-8"),
        (f"{HEADER}11.5000002,30,7\n10,1200,44", "utf-8"),
    ],
)
def test_azure_csv_however_it_was_saved(read, text, encoding):
    rows = [(r.arrival_ns, r.input_tokens, r.output_tokens) for r in read(text, encoding)]
    assert rows == [(0, 1200, 44), (1_500_000_200, 30, 7)]


@pytest.mark.parametrize("scale", [1, 0.1, 0.013])
def test_equal_hash_ids_are_equal_tokens_at_any_scale(read, scale):
    rows = [
        {"timestamp": 0, "input_length": 1100, "output_length": 5, "hash_ids": [1, 2, 3]},
        {"timestamp": 40, "input_length": 1500, "output_length": 50, "hash_ids": [1, 2, 4]},
    ]
    workload = reshape(read(rows), first=None, time_scale=2, input_scale=scale, output_scale=0.1)
    prompts = [synthetic_prompt(request, row, 50_000) for row, request in enumerate(workload)]
    assert [len(prompt) for prompt in prompts] == [round(1100 * scale), round(1500 * scale)]
    assert len(os.path.commonprefix(prompts)) == round(1024 * scale)  # noqa: RUF071
    assert [(r.arrival_ns, r.output_tokens) for r in workload] == [(0, 1), (80_000_000, 5)]


def test_real_prompts_stop_where_the_model_does_unless_a_length_is_given(read):
    chat = [{"role": "user", "content": "line\u2028break"}]
    workload = read([{"prompt": "hi", "max_tokens": 9}, {"messages": chat, "output_length": 3}])
    assert [(r.prompt, r.output_tokens, r.ignore_eos) for r in workload] == [("hi", 9, False), (chat, 3, True)]


@pytest.mark.parametrize("name", [name for name in SCENARIOS if name != "frontend"])
def test_a_saved_scenario_reads_back_the_same(tmp_path, name):
    workload = SCENARIOS[name](Traffic(Costs().calibration(), seed=3)).workload
    write_workload(workload, tmp_path / "saved.jsonl")
    assert read_workload(tmp_path / "saved.jsonl") == workload


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (HEADER, "no requests"),
        ("a,b\n1,2", "CSV header"),
        (f"{HEADER}31/13/2024 10:00:00,5,5", "line 2: TIMESTAMP"),
        (f"{HEADER}1,1.200,5", "line 2: ContextTokens"),
        (f"{HEADER}1,5,5\n2,5,-1", "line 3: GeneratedTokens"),
        (f"{HEADER}1,1,200,5", "line 2: has 4 fields"),
        ('{"prompt": "a"}\n{oops', "line 2: not valid JSON"),
        ('{"prompt": "a", "timestamp": NaN}', "timestamp must be a number"),
        ('{"input_length": 5}', "needs output_length"),
        ('{"input_length": "many", "output_length": 1}', "input_length must be"),
        ('{"prompt": "a", "timestamp": 1}\n{"prompt": "b"}', "every row or in none"),
        ('{"input_length": 40, "output_length": 1, "hash_ids": [1, 2, 3]}', "512 tokens"),
        ('{"resourceSpans": []}', "span file"),
    ],
)
def test_a_bad_workload_names_the_line_and_the_fault(read, text, message):
    with pytest.raises(TracekitError, match=message):
        read(text)


@pytest.mark.parametrize(
    "times",
    [
        ("11/16/2023 11:59:59 AM", "11/16/2023 12:00:00.5 PM"),
        ("30.11.2023 23:59:59", "01.12.2023 00:00:00.5"),
        ("3/4/23 9:00:00", "3/4/23 9:00:01.5"),
        ("16 Nov 2023 18:00:00", "16-Nov-2023 18:00:01.5"),
        ("1700000000000", "1700000001500"),
        ("1790000000.25", "1790000001.75"),
        ("1790000000000000000", "1790000001500000000"),
        ("20231116185959", "20231116190000.5"),
        ("20231116.185959", "20231116.190000.5"),
        ("20231116185959000", "20231116190000500"),
        ("20231116T185959Z", "20231116-200000.5+01:00"),
    ],
    ids=lambda times: times[0],
)
def test_other_spellings_of_times_in_either_layout(read, times):
    as_json = [json.loads(time) if time.replace(".", "").isdigit() and time[:2] != "20" else time for time in times]
    for text in (
        HEADER + "\n".join(f"{time},5,5" for time in times),
        [{"timestamp": t, "prompt": "a"} for t in as_json],
    ):
        assert [r.arrival_ns for r in read(text)] == [0, 1_500_000_000]


@pytest.mark.parametrize(
    ("times", "words"),
    [
        (("03/04/2023 23:59:59", "04/04/2023 00:00:00"), "day-first or month-first"),
        (("45246.7609", "45246.7616"), "a spreadsheet's date"),
        (("20231116", "20231117"), "a date with no minutes"),
        (("231116185959", "231116190000"), "two-digit year"),
        (("1790000000", "1790000001000"), "another unit"),
        (("0", "1790000001"), "another unit"),
        (("16112023181546", "16112023181646"), "some other unit"),
        (("01112023181546", "01112023181646"), "some other unit"),
        (("638357553460000000", "638357554060000000"), "some other unit"),
    ],
)
def test_times_that_could_mean_two_loads_are_refused_in_either_layout(read, times, words):
    for text in (HEADER + "\n".join(f"{time},5,5" for time in times), [{"timestamp": t, "prompt": "a"} for t in times]):
        with pytest.raises(TracekitError, match=rf"line \d.*{words}"):
            read(text)


def test_a_monotonic_clock_keeps_its_layouts_unit(read):
    assert read([{"timestamp": ms, "prompt": "a"} for ms in (2_592_000_000, 2_592_001_000)])[1].arrival_ns == 10**9
    assert read(f"{HEADER}2592000,5,5\n2592001,5,5")[1].arrival_ns == 10**9


def test_json_may_be_an_array_with_keys_in_any_case(read):
    rows = [{"Timestamp": 0, "InputLength": 9, "OUTPUT_LENGTH": 2}, {"timestamp": 6e4, "Prompt": "a", "Max Tokens": 3}]
    workload = read(json.dumps(rows, indent=2))
    assert [(r.arrival_ns, r.input_tokens, r.output_tokens) for r in workload] == [(0, 9, 2), (60 * 10**9, None, 3)]
    assert read(rows) == workload
    with pytest.raises(TracekitError, match="item 2: timestamp is given twice"):
        read(json.dumps([rows[0], rows[1] | {"TIMESTAMP": 1}]))


def test_a_time_under_a_name_that_is_not_read_gets_a_warning(read, caplog):
    read([{"arrival_time": 5, "prompt": "a"}])
    assert "arrival_time is not read" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        f"{HEADER.strip()},User ID,Session ID\n0,20,1,ann,7.0\n1,50,1,ann,7.0\n2,50,1,,\n",
        [
            {"input_length": 20, "output_length": 1, "user": "ann", "user_id": 3, "conversation_id": 7},
            {"input_length": 50, "output_length": 1, "Tenant": " ann", "gen_ai.conversation.id": 7.0},
            {"input_length": 50, "output_length": 1, "user": "", "conversation_id": None},
        ],
    ],
)
def test_rows_name_their_user_and_the_turns_of_a_conversation_share_a_prefix(read, text):
    workload = read(text)
    assert [(r.user, r.conversation_id) for r in workload] == [("ann", "7"), ("ann", "7"), (None, None)]
    first, second, other = (synthetic_prompt(request, row, 50_000) for row, request in enumerate(workload))
    assert first == second[:20] != other[:20]


def test_a_user_that_is_no_id_gets_one_warning(read, caplog):
    assert [r.user for r in read([{"prompt": "a", "user": {"name": "ann"}}] * 2)] == [None, None]
    assert caplog.messages == ["line 1: user is not read, because it is neither text nor a whole number"]


@pytest.mark.parametrize(
    "opening",
    [{"input_length": 9}, {"prompt": "hi"}, {"prompt": [4, 5]}, {"messages": [{"role": "user", "content": "hi"}]}],
)
def test_each_turn_extends_the_one_before_whatever_the_prompt_is(read, opening):
    turns = with_turns(read([opening | {"output_length": 4}]), 3, gap_ns=5)
    prompts = [request.prompt or synthetic_prompt(request, row, 256) for row, request in enumerate(turns)]
    assert [(r.arrival_ns, r.conversation_id) for r in turns] == [(ns, "conversation-1") for ns in (0, 5, 10)]
    assert len(prompts[0]) < len(prompts[1]) < len(prompts[2])
    assert [prompts[2][: len(prompt)] for prompt in prompts] == prompts
    with pytest.raises(TracekitError, match="has its own already"):
        with_turns(turns, 2, gap_ns=5)


def test_tenants_get_whole_conversations_and_a_burst_is_a_new_tenants(read, tmp_path):
    rows = [{"timestamp": ms, "input_length": 9, "output_length": 1} for ms in range(7)]
    rows[0]["user"] = "tenant-5"
    workload = with_burst(with_tenants(with_turns(read(rows), 2, gap_ns=0), 3), 10)
    assert Counter(r.user for r in workload) == {"tenant-5": 2, "tenant-6": 10} | {f"tenant-{n}": 4 for n in (1, 2, 3)}
    assert len({(r.user, r.conversation_id) for r in workload}) == 7 + 1
    assert {r.arrival_ns for r in workload if r.user == "tenant-6"} == {3_000_000}
    write_workload(workload, tmp_path / "saved.jsonl")
    assert read_workload(tmp_path / "saved.jsonl") == workload
