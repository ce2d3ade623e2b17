"""Prometheus metrics. The `kernel_` names are PhariaEngine's, so its dashboards keep working."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        route, run = ["method", "path", "status"], ["namespace", "name", "status"]
        self._requests = self._counter("kernel_http_requests", "HTTP requests.", route)
        self._request_seconds = self._histogram("kernel_http_requests", "HTTP requests", route)
        self._runs = self._counter("kernel_skill_execution", "Skill calls.", run)
        self._run_seconds = self._histogram("kernel_skill_execution", "skill calls", run)
        self._fetch_seconds = self._histogram("kernel_skill_fetch", "skill fetches", run[:2])
        self._csi = self._counter("kernel_csi_requests", "CSI requests.", ["function"])
        self._tokens = self._counter("pharia_tokens", "Tokens by model.", ["model", "kind"])

    def request(self, method: str, path: str, status: int, seconds: float) -> None:
        self._requests.labels(method, path, status).inc()
        self._request_seconds.labels(method, path, status).observe(seconds)

    def skill_run(self, namespace: str, name: str, status: str, seconds: float) -> None:
        self._runs.labels(namespace, name, status).inc()
        self._run_seconds.labels(namespace, name, status).observe(seconds)

    def skill_fetch(self, namespace: str, name: str, seconds: float) -> None:
        self._fetch_seconds.labels(namespace, name).observe(seconds)

    def csi_request(self, function: str) -> None:
        self._csi.labels(function).inc()

    def tokens(self, model: str, prompt: int, completion: int) -> None:
        self._tokens.labels(model, "prompt").inc(prompt)
        self._tokens.labels(model, "completion").inc(completion)

    def watch(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        """Export a value that is kept elsewhere. A name in `_total` is a counter."""
        self.registry.register(_Watched(name, meaning, read))

    def _counter(self, name: str, meaning: str, labels: list[str]) -> Counter:
        return Counter(name, meaning, labels, registry=self.registry)

    def _histogram(self, name: str, of: str, labels: list[str]) -> Histogram:
        name, meaning = f"{name}_duration_seconds", f"How long {of} take."
        return Histogram(name, meaning, labels, registry=self.registry, buckets=_SECONDS)


@dataclass(frozen=True)
class _Watched(Collector):
    name: str
    meaning: str
    read: Callable[[], float]

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily if self.name.endswith("_total") else GaugeMetricFamily
        yield family(self.name, self.meaning, value=self.read())
