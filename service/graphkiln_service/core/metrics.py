"""Prometheus metrics: this process's own counters, and the figures that all processes share."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from graphkiln.protocol.wire import Cache, State, Target


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "graphkiln_compile_requests", "Compile requests taken.", ["cache"], registry=registry
        )
        self.errors = Counter(
            "graphkiln_request_errors", "Requests refused.", ["code"], registry=registry
        )
        self.uploaded = Counter("graphkiln_uploaded_bytes", "Bytes uploaded.", registry=registry)
        self.evicted = Counter("graphkiln_evicted_bytes", "Bytes evicted.", registry=registry)
        self.inference = Histogram(
            "graphkiln_inference_seconds", "Inference that succeeded.", registry=registry
        )
        for cache in Cache:
            self.requests.labels(cache)

    def render(self, counts: Mapping[str, int], depth: int, targets: Sequence[Target]) -> bytes:
        return generate_latest(self._registry) + generate_latest(_Shared(counts, depth, targets))


@dataclass
class _Shared(Collector):
    counts: Mapping[str, int]
    depth: int
    targets: Sequence[Target]

    def collect(self) -> Iterator[Metric]:
        started = self.counts.get("started", 0)
        yield CounterMetricFamily("graphkiln_attempts", "Attempts begun by workers.", started)

        jobs = CounterMetricFamily("graphkiln_jobs", "Jobs that have ended.", labels=["state"])
        for state in State:
            if state.finished:
                jobs.add_metric([state], self.counts.get(state, 0))
        yield jobs
        yield GaugeMetricFamily("graphkiln_queue_depth", "Jobs queued or running.", self.depth)

        failures = CounterMetricFamily("graphkiln_failures", "Failed compiles.", labels=["code"])
        stages = SummaryMetricFamily("graphkiln_stage_seconds", "Compile stages.", labels=["stage"])
        for name, count in sorted(self.counts.items()):
            match name.split(":"):
                case ["failure", code]:
                    failures.add_metric([code], count)
                case ["stage", stage, "runs"]:
                    stages.add_metric([stage], count, self.counts.get(f"stage:{stage}:us", 0) / 1e6)
        yield from (failures, stages)

        workers = GaugeMetricFamily("graphkiln_workers", "Running workers.", labels=["target"])
        for name in sorted({target.name for target in self.targets}):
            workers.add_metric([name], sum(t.workers for t in self.targets if t.name == name))
        yield workers
