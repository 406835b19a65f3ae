"""What a what-if can change, and the workers' limits that follow."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from instrumented_engine.config import EngineConfig, Role
from instrumented_engine.errors import EngineError
from instrumented_engine.scheduling.limits import Limits
from tracekit.errors import TracekitError

ENGINE_SETTINGS = ("token_budget", "chunked_prefill", "policy", "max_seqs", "num_blocks", "prefix_caching")
ROLES: tuple[Role, Role] = ("prefill", "decode")
MOST_REPLICAS = 1024
_MOST = {"rate": 1e4, "link_gbit_per_s": 1e6, "replicas": MOST_REPLICAS, "repeat": 100_000, "num_blocks": 50_000_000}
_NAMES = (*ENGINE_SETTINGS, "block_size", "rate", "repeat", "replicas", "disaggregate", "link_gbit_per_s")


@dataclass(frozen=True)
class Changes:
    given: Mapping[str, Any]

    def __post_init__(self) -> None:
        for name, setting in self.given.items():
            _check(name if name in _NAMES else _without_role(name), setting)

    @property
    def rate(self) -> float:
        return float(self.given.get("rate", 1))

    @property
    def repeat(self) -> int:
        return int(self.given.get("repeat", 1))

    @property
    def replicas(self) -> int:
        return int(self.given.get("replicas", 1))

    def applied_to(self, recorded: list[Limits]) -> list[Limits]:
        """One for a colocated engine, or two for separate pools."""
        if not self.given.get("disaggregate", len(recorded) == 2):
            if stray := [name for name in self.given if name not in _NAMES or name == "link_gbit_per_s"]:
                raise TracekitError(f"{stray[0]} needs disaggregate=true")
            larger = {name: max(getattr(limits, name) for limits in recorded) for name in ("max_seqs", "num_blocks")}
            return [self._changed(replace(recorded[0], **larger), "colocated")]
        prefill, decode = self._changed(recorded[0], "prefill"), self._changed(recorded[-1], "decode")
        return [prefill, replace(decode, prefix_caching=False)]

    def _changed(self, limits: Limits, role: Role) -> Limits:
        own = {name: self.given.get(f"{role}_{name}", self.given.get(name)) for name in ENGINE_SETTINGS}
        own = {name: setting for name, setting in own.items() if setting is not None}
        # As on the command line: with chunking off, the budget is enough for any prompt unless it is given.
        if own.get("chunked_prefill") is False and limits.chunked_prefill:
            own.setdefault("token_budget", limits.max_context_tokens + limits.max_seqs)
        if own.get("token_budget", limits.token_budget) < limits.token_budget:  # Or it would refuse long prompts.
            own.setdefault("chunked_prefill", True)
        if block_size := self.given.get("block_size"):  # The pool stays as many tokens.
            own["block_size"] = block_size
            own.setdefault("num_blocks", max(limits.num_blocks * limits.block_size // block_size, 1))
        return replace(limits, role=role, **own)


def checked_as_recorded(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The user's word for what the engine ran with."""
    known = (*ENGINE_SETTINGS, "block_size")
    if stray := [name for name in settings if name not in known]:
        raise TracekitError(f"{stray[0]!r} is no setting of a recorded engine; those are {', '.join(known)}")
    return dict(Changes(settings).given)


def spelled(settings: Mapping[str, Any]) -> str:
    """As `--set` takes them."""
    return " ".join(f"{name}={f'{v:.4g}' if isinstance(v, float) else str(v).lower()}" for name, v in settings.items())


def _without_role(name: str) -> str:
    role, _, rest = name.partition("_")
    if role not in ROLES or rest not in ENGINE_SETTINGS:
        raise TracekitError(
            f"there is no setting {name!r}; there are {', '.join(_NAMES)}, and the first six after prefill_ or decode_"
        )
    return rest


def _check(name: str, setting: Any) -> None:
    if name in ("chunked_prefill", "prefix_caching", "disaggregate"):
        if not isinstance(setting, bool):
            raise TracekitError(f"{name} must be true or false, not {setting!r}")
    elif name in (*ENGINE_SETTINGS, "block_size"):
        try:
            EngineConfig(**{name: setting})
        except EngineError as error:
            raise TracekitError(str(error)) from None
    elif name in ("rate", "link_gbit_per_s"):
        if type(setting) not in (int, float) or not setting >= 1e-4:
            raise TracekitError(f"{name} must be a number of at least 0.0001, not {setting!r}")
    elif type(setting) is not int or setting < 1:
        raise TracekitError(f"{name} must be a whole number of at least 1, not {setting!r}")
    if name in _MOST and not (setting or 0) <= _MOST[name]:
        raise TracekitError(f"{name} can be at most {_MOST[name]:,.0f}, not {setting!r}")
