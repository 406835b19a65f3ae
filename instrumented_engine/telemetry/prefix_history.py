"""Remembers recent prompts, cached or not, in order to say why a new one missed the cache."""

from array import array
from bisect import bisect_left, insort
from collections import defaultdict
from typing import NamedTuple

_WIDTH = array("I").itemsize
_CAPACITY_TOKENS = 4_000_000
_PROBE_TOKENS = 16
_MAX_EDIT_TOKENS = 1024
_MIN_HIDDEN_TOKENS = 2 * _PROBE_TOKENS


class CacheVerdict(NamedTuple):
    miss_reason: str
    lost_tokens: int
    shares_with: int | None
    shared_tokens: int
    diverged_at: int | None


class _Seen(NamedTuple):
    tokens: bytes
    key: int
    salt: str | None


class PrefixHistory:
    """Sequences are kept as sorted bytes, so the longest common prefix is with a neighbour."""

    def __init__(self, block_size: int, prefix_caching: bool) -> None:
        self._block_size = block_size
        self._prefix_caching = prefix_caching
        self._by_key: dict[int, _Seen] = {}
        self._sorted: list[_Seen] = []
        self._sorted_by_salt: dict[str | None, list[_Seen]] = defaultdict(list)
        self._probes: dict[bytes, tuple[_Seen, int]] = {}
        self._num_tokens = 0

    def remember(self, key: int, token_ids: list[int], salt: str | None) -> None:
        """Note the tokens that a request has put in the cache, replacing any earlier note of it."""
        if key in self._by_key:
            self._forget(key)
        seen = self._by_key[key] = _Seen(array("I", token_ids).tobytes(), key, salt)
        insort(self._sorted, seen)
        insort(self._sorted_by_salt[salt], seen)
        self._probes.update((probe, (seen, position)) for probe, position in _aligned_probes(seen.tokens))
        self._num_tokens += len(token_ids)
        while self._num_tokens > _CAPACITY_TOKENS:
            self._forget(next(iter(self._by_key)))

    def explain(self, prompt: list[int], salt: str | None, cached_tokens: int) -> CacheVerdict:
        """Of several reasons, the verdict is the one that lost most. What a connector fetched was not lost either."""
        tokens = array("I", prompt).tobytes()
        own_shared, own_key = _longest_prefix(self._sorted_by_salt.get(salt, []), tokens)
        any_shared, _ = _longest_prefix(self._sorted, tokens)

        def reusable(num_tokens: int) -> int:
            return max(min(num_tokens, len(prompt) - 1) // self._block_size * self._block_size, cached_tokens)

        losses = {
            "evicted": reusable(own_shared) - cached_tokens,
            "salt": reusable(any_shared) - reusable(own_shared),
            "diverged": reusable(any_shared + self._hidden_tokens(tokens, any_shared)) - reusable(any_shared),
        }
        reason, lost_tokens = max(losses.items(), key=lambda loss: loss[1])
        if not self._prefix_caching:
            reason, lost_tokens = "disabled", reusable(own_shared) - cached_tokens
        elif lost_tokens <= 0 and cached_tokens:
            reason, lost_tokens = "none", 0
        elif lost_tokens <= 0:
            # One common token is only a start-of-text marker, or chance.
            is_short = own_shared > 1
            reason, lost_tokens = ("short", min(own_shared, len(prompt) - 1)) if is_short else ("cold", 0)
        diverged_at = any_shared if reason == "diverged" else None
        return CacheVerdict(reason, lost_tokens, own_key if own_shared else None, own_shared, diverged_at)

    def _hidden_tokens(self, tokens: bytes, edit_start: int) -> int:
        """The longest run soon after the edit that an earlier sequence holds too, even if shifted."""
        longest = 0
        position = edit_start
        end = min(edit_start + _MAX_EDIT_TOKENS, len(tokens) // _WIDTH)
        while position < end:
            match = self._probes.get(tokens[position * _WIDTH : (position + _PROBE_TOKENS) * _WIDTH])
            if match is None:
                position += 1
                continue
            seen, other = match
            ours, theirs = position * _WIDTH, other * _WIDTH
            ahead = _common_tokens(tokens[ours:], seen.tokens[theirs:])
            behind = _common_tokens(tokens[edit_start * _WIDTH : ours][::-1], seen.tokens[:theirs][::-1])
            edit_tokens = position - behind - edit_start
            if ahead + behind >= max(_MIN_HIDDEN_TOKENS, edit_tokens):
                longest = max(longest, ahead + behind)
            position += ahead
        return longest

    def _forget(self, key: int) -> None:
        seen = self._by_key.pop(key)
        for sequences in (self._sorted, self._sorted_by_salt[seen.salt]):
            del sequences[bisect_left(sequences, seen)]
        if not self._sorted_by_salt[seen.salt]:
            del self._sorted_by_salt[seen.salt]
        for probe, _ in _aligned_probes(seen.tokens):
            if probe in self._probes and self._probes[probe][0] is seen:
                del self._probes[probe]
        self._num_tokens -= len(seen.tokens) // _WIDTH


def _aligned_probes(tokens: bytes) -> list[tuple[bytes, int]]:
    positions = range(0, len(tokens) // _WIDTH - _PROBE_TOKENS + 1, _PROBE_TOKENS)
    return [(tokens[at * _WIDTH : (at + _PROBE_TOKENS) * _WIDTH], at) for at in positions]


def _longest_prefix(sequences: list[_Seen], tokens: bytes) -> tuple[int, int | None]:
    """Its length, and the key of a request that has it."""
    index = bisect_left(sequences, tokens, key=lambda seen: seen.tokens)
    neighbours = sequences[max(0, index - 1) : index + 1]
    return max(((_common_tokens(tokens, seen.tokens), seen.key) for seen in neighbours), default=(0, None))


def _common_tokens(first: bytes, second: bytes) -> int:
    lengths = range(1, min(len(first), len(second)) // _WIDTH + 1)
    return bisect_left(lengths, True, key=lambda length: first[: length * _WIDTH] != second[: length * _WIDTH])
