"""Wraps a vLLM scheduler's methods. Each runs vLLM's own code unchanged, and whatever we do around it may fail."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from instrumented_engine.clock import now_ns
from instrumented_engine.errors import first_line
from instrumented_engine.vllm_plugin.observer import Observer

# Under vLLM's own logger, so that it is formatted and shown like the rest.
_logger = logging.getLogger("vllm.tracekit")

if TYPE_CHECKING:
    _Stock = Any
else:
    _Stock = object


class Hooks(_Stock):  # type: ignore[misc]
    _observer: Observer | None = None
    _close_tracer: Callable[[], None] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        try:
            # OpenTelemetry may be missing.
            from instrumented_engine.vllm_plugin.request_labels import RequestLabels
            from instrumented_engine.vllm_plugin.start import start_tracer

            tracer = start_tracer(self, _logger)
            self._close_tracer = tracer.close
            self._observer = Observer(self, tracer.record, RequestLabels(self.scheduler_config.policy, _logger).of)
            self._watch_allocations()
            self._watch_lookups()
        except Exception as error:
            self._switch_off(error)

    def add_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        self._observe(Observer.arrived, request)
        return super().add_request(request, *args, **kwargs)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        start_ns = now_ns()
        output = super().schedule(*args, **kwargs)
        self._observe(Observer.scheduled, output, start_ns)
        return output

    def _preempt_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        self._observe(Observer.preempted, request)
        return super()._preempt_request(request, *args, **kwargs)

    def update_from_output(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = super().update_from_output(scheduler_output, *args, **kwargs)
        self._observe(Observer.executed, scheduler_output)
        return outputs

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        self._observe(Observer.finished, request)
        return super()._free_request(request, *args, **kwargs)

    def shutdown(self) -> Any:
        self._observer, close, self._close_tracer = None, self._close_tracer, None
        try:
            if close:
                close()
        except Exception as error:
            _logger.warning("tracekit: %s", first_line(error))
        return super().shutdown()

    def _watch_allocations(self) -> None:
        """A refusal of blocks leaves no other sign."""
        allocate = self.kv_cache_manager.allocate_slots

        def watched(request: Any, *args: Any, **kwargs: Any) -> Any:
            blocks = allocate(request, *args, **kwargs)
            if blocks is None:
                self._observe(Observer.refused_blocks, request)
            return blocks

        self.kv_cache_manager.allocate_slots = watched

    def _watch_lookups(self) -> None:
        """Nor does a connector that has yet to learn what it holds."""
        if (connector := getattr(self, "connector", None)) is None:
            return
        look_up = connector.get_num_new_matched_tokens

        def watched(request: Any, *args: Any, **kwargs: Any) -> Any:
            answer = look_up(request, *args, **kwargs)
            self._observe(Observer.looked_up, request, answer)
            return answer

        connector.get_num_new_matched_tokens = watched

    def _observe(self, note: Callable[..., None], *details: Any) -> None:
        if self._observer:
            try:
                note(self._observer, *details)
            except Exception as error:
                self._switch_off(error)

    def _switch_off(self, error: Exception) -> None:
        self._observer = None
        _logger.warning(
            "tracekit: tracing is off, and serving goes on: %s: %s", type(error).__name__, first_line(error)
        )
