"""Short stories with blocks of 4. Each step is shown as {key: new tokens}."""

import itertools

import pytest

from benchmarks.simulation import make_limits
from instrumented_engine import SamplingParams
from instrumented_engine.records import Preemption
from instrumented_engine.scheduling.block_pool import BlockPool
from instrumented_engine.scheduling.scheduler import Scheduler
from instrumented_engine.scheduling.sequence import Sequence


class Story:
    def __init__(self, **settings):
        self.scheduler = Scheduler(make_limits(**{"block_size": 4, "token_budget": 10, "num_blocks": 50} | settings))
        self._tokens = itertools.count(1000)

    def add(self, key, prompt, max_tokens=20, **options):
        prompt = [next(self._tokens) for _ in range(prompt)] if isinstance(prompt, int) else list(prompt)
        seq = Sequence(key, prompt, SamplingParams(max_tokens=max_tokens), **options)
        self.scheduler.add(seq)
        return seq

    def step(self):
        self.plan = self.scheduler.schedule()
        sampled = [next(self._tokens) for member in self.plan.members if member.samples]
        for seq in self.scheduler.update(self.plan, sampled):
            if seq.finish_reason:
                self.scheduler.remove(seq)
        return {member.seq.key: member.new_tokens for member in self.plan.members}

    def steps(self, number):
        return [self.step() for _ in range(number)]


def test_a_long_prompt_takes_what_the_decodes_leave():
    story = Story()
    story.add("chat", 3)
    story.step()
    story.add("long", 20)
    story.add("next", 2)
    assert story.step() == {"chat": 1, "long": 9}
    assert story.plan.wait_reason == "token_budget"
    assert story.steps(2) == [{"chat": 1, "long": 9}, {"chat": 1, "long": 2, "next": 2}]


def test_without_chunking_a_prompt_waits_for_a_step_that_holds_it_whole():
    story = Story(chunked_prefill=False)
    story.add("a", 6)
    story.add("b", 6)
    assert story.steps(2) == [{"a": 6}, {"a": 1, "b": 6}]


def test_prefill_first_skips_streams_until_prompts_are_done():
    story = Story(policy="prefill_first")
    story.add("chat", 3)
    story.step()
    story.add("long", 15)
    assert story.steps(3) == [{"long": 10}, {"long": 5}, {"chat": 1, "long": 1}]


def test_a_static_batch_takes_those_waiting_when_it_opens_and_nobody_later():
    story = Story(policy="static")
    story.add("a", 8, max_tokens=2)
    story.add("b", 8, max_tokens=3)
    assert story.step() == {"a": 8, "b": 2}
    story.add("late", 2)
    assert story.steps(3) == [{"b": 6}, {"a": 1, "b": 1}, {"b": 1}]
    assert story.plan.wait_reason == "policy"
    assert story.step() == {"late": 2}


def test_admission_stops_at_max_seqs():
    story = Story(max_seqs=1)
    story.add("a", 2, max_tokens=1)
    story.add("b", 2)
    assert story.step() == {"a": 2}
    assert story.plan.wait_reason == "max_seqs"
    assert story.step() == {"b": 2}


def test_admission_needs_room_for_the_whole_prompt_and_the_head_blocks_the_queue():
    story = Story(num_blocks=4)
    story.add("a", 5, max_tokens=3)
    story.add("big", 12, max_tokens=1)
    story.add("small", 1, max_tokens=1)
    assert story.step() == {"a": 5}
    assert story.plan.wait_reason == "kv_blocks"


def test_the_youngest_is_preempted_and_recomputes_its_prompt_and_output():
    story = Story(num_blocks=2, prefix_caching=False)
    story.add("old", 4, max_tokens=2)
    story.add("young", 4, max_tokens=3)
    assert story.steps(2) == [{"old": 4, "young": 4}, {"old": 1}]
    assert story.plan.preemptions == [Preemption("young", by_key="old", discarded_tokens=4)]
    assert story.step() == {"young": 5}
    assert story.plan.members[0].kind == "recompute"
    story.step()
    assert story.plan.members[0].kind == "decode"


def test_a_recomputation_larger_than_the_budget_is_split_even_without_chunking():
    story = Story(num_blocks=4, token_budget=4, chunked_prefill=False, prefix_caching=False)
    story.add("old", 3, max_tokens=7)
    story.add("young", 3, max_tokens=12)
    assert story.steps(9)[-2:] == [{"young": 4}, {"young": 4}]


@pytest.mark.parametrize(
    ("prompt", "salt", "cached"),
    [
        (range(10), None, 8),
        (range(8), None, 4),  # The last token must run, and so must its block.
        ([0, 1, 2, 3, 4, 99, 6, 7, 8], None, 4),
        ([99, 1, 2, 3, 4, 5, 6, 7, 8], None, 0),
        (range(10), "tenant", 0),
    ],
)
def test_a_hit_covers_whole_blocks_with_the_same_history_and_salt(prompt, salt, cached):
    story = Story()
    story.add("first", range(10), max_tokens=1)
    story.step()
    second = story.add("second", prompt, cache_salt=salt)
    story.step()
    assert second.num_cached_tokens == cached


def test_members_of_one_step_share_blocks():
    story = Story(token_budget=20)
    first, second = story.add("a", range(9)), story.add("b", range(9))
    assert story.step() == {"a": 9, "b": 1}
    assert first.block_table[:2] == second.block_table[:2]


def test_eviction_takes_the_least_recently_used_prefix_from_its_tail():
    story = Story(num_blocks=5, token_budget=50)
    for key, prompt in enumerate([range(9), range(100, 109), range(9), range(200, 205)]):
        story.add(key, prompt, max_tokens=1)
        story.step()
    kv = story.scheduler.kv
    hits = [len(kv.cached_prefix(Sequence(9, list(p), SamplingParams()))) for p in (range(9), range(100, 109))]
    assert hits == [2, 1]


def test_freeing_a_block_twice_is_caught():
    pool = BlockPool(1)
    pool.release(pool.allocate())
    with pytest.raises(AssertionError, match="freed twice"):
        pool.release(0)


@pytest.mark.parametrize(
    ("settings", "prompt", "max_tokens", "reason"),
    [
        ({}, 0, 1, "empty"),
        ({}, 65_000, 1000, "context"),
        ({"num_blocks": 2, "block_size": 4}, 5, 5, "num_blocks"),
        ({"num_blocks": 2, "block_size": 4}, 5, 4, None),
        ({"token_budget": 8, "chunked_prefill": False}, 9, 1, "token_budget"),
        ({"token_budget": 8}, 9, 1, None),
    ],
)
def test_what_can_never_fit(settings, prompt, max_tokens, reason):
    answer = make_limits(**settings).why_never_fits(prompt, max_tokens)
    assert reason in answer if reason else answer is None
