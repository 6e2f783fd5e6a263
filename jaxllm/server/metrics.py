"""What Prometheus reads."""

from collections.abc import Callable

import jax
import prometheus_client as prometheus

from jaxllm.engine.engine import Engine

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)


class Metrics:
    def __init__(self, in_hand: Callable[[], int]) -> None:
        self._registry = own = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=own)
        self.requests = prometheus.Counter("jaxllm_requests", "Answered.", ["route", "status"], registry=own)
        self.tokens = prometheus.Counter("jaxllm_tokens", "Of finished requests.", ["kind"], registry=own)
        self.first_token, self.duration = (
            prometheus.Histogram(f"jaxllm_{name}_seconds", "From a request's arrival.", buckets=_SECONDS, registry=own)
            for name in ("first_token", "request")
        )
        prometheus.Gauge("jaxllm_choices_in_hand", "Running or waiting.", registry=own).set_function(in_hand)

    def watch(self, engine: Engine) -> None:
        slots = prometheus.Gauge("jaxllm_slots_in_use", "Of the batch.", registry=self._registry)
        slots.set_function(lambda: engine.num_running)
        compiling = prometheus.Gauge("jaxllm_programs_compiling", "Behind the steps.", registry=self._registry)
        compiling.set_function(lambda: engine.num_compiling)
        compiled = prometheus.Counter("jaxllm_compilations", "Since the server was ready.", registry=self._registry)
        jax.monitoring.register_event_duration_secs_listener(
            lambda event, *_, **__: compiled.inc(event.endswith("jaxpr_to_mlir_module_duration"))
        )

    def text(self) -> bytes:
        return prometheus.generate_latest(self._registry)
