"""Logs, Prometheus metrics and OpenTelemetry traces."""

import json
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.trace import NoOpTracer, Tracer
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
caller_name: ContextVar[str | None] = ContextVar("caller_name", default=None)
skill_digest: ContextVar[str] = ContextVar("skill_digest", default="")

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}
_SHORT_DIGEST = len("sha256:") + 12
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
_NOT_SUMMED: dict[str, Callable[[Iterable[float]], float]] = {
    "kernel_skill_cache_items": max,
    "pharia_jobs_queued": max,
    "pharia_jobs_running": max,
    "pharia_jobs_stored_bytes": max,
    "pharia_jobs_longest_wait_seconds": max,
    "process_start_time_seconds": min,
}


def configure_logging(level: str, style: str, server: int | None = None) -> None:
    """One record a line. `server` is this process's number, in a host that has several."""
    as_json = style == "json" or (style == "auto" and not sys.stderr.isatty())
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if as_json else TextFormatter())
    if server:
        handler.addFilter(lambda record: vars(record).setdefault("server", server) is not None)
    # Libraries stay at warnings: below that, some of them log request bodies and URLs.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("pharia_host").setLevel(level.upper())


def log_for_a_command() -> None:
    """Only errors, and where a skill runs without its tuning, which its answers do not show."""
    configure_logging("error", "text")
    logging.getLogger("pharia_host.tuning").setLevel(logging.WARNING)


def quieten_clients() -> None:
    """Also where another program sets up logging, as pytest does.

    Below warnings they log URLs and headers, which can hold a key, and the arguments of calls.
    """
    for library in ("httpx2", "httpcore2", "mcp.client"):
        logging.getLogger(library).setLevel(logging.WARNING)


def without_control_codes(text: str) -> str:
    """Skills and models write this text, and must not steer the operator's terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    fields = {key: value for key, value in vars(record).items() if key not in _STANDARD}
    if current := request_id.get():
        fields["request_id"] = current
    if caller := caller_name.get():
        fields["caller"] = caller
    if digest := skill_digest.get():
        fields["digest"] = digest
    return fields


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = _fields(record)
        request = f"[{fields['request_id'][:8]}] " if "request_id" in fields else ""
        server = f"#{fields['server']} " if "server" in fields else ""
        when = self.formatTime(record, "%H:%M:%S")
        text = f"{when} {record.levelname.lower():<7} {server}{request}{record.getMessage()}"
        if caller := fields.get("caller"):
            text += f" for {caller}"
        if digest := fields.get("digest"):
            text += f" ({digest[:_SHORT_DIGEST]})"
        trace = self.formatException(record.exc_info) if record.exc_info else None
        if trace := trace or fields.get("traceback"):
            text += f"\n{trace.rstrip()}"
        # Indented, so that a line printed by a skill cannot pass for a record.
        return without_control_codes(text).replace("\n", "\n    ")


class Metrics:
    """The `kernel_` names are PhariaEngine's, so that its dashboards keep working."""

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
        self._jobs = self._counter("pharia_jobs_ended", "Finished jobs.", ["namespace", "status"])

    def request(self, method: str, path: str, status: int, seconds: float) -> None:
        self._requests.labels(method, path, status).inc()
        self._request_seconds.labels(method, path, status).observe(seconds)

    def skill_run(self, namespace: str, name: str, status: str, seconds: float) -> None:
        self._runs.labels(namespace, name, status).inc()
        self._run_seconds.labels(namespace, name, status).observe(seconds)

    def skill_fetch(self, namespace: str, name: str, seconds: float) -> None:
        self._fetch_seconds.labels(namespace, name).observe(seconds)

    def job_ended(self, namespace: str, status: str) -> None:
        self._jobs.labels(namespace, status).inc()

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


def add_up(processes: Iterable[Iterable[Metric]]) -> list[Metric]:
    """The metrics of a host, from those of its processes."""
    families: dict[str, tuple[Metric, dict[object, Sample]]] = {}
    for family in chain.from_iterable(processes):
        _, samples = families.setdefault(family.name, (copy(family), {}))
        for sample in family.samples:
            key = (name := sample.name), *sample.labels.items()
            if known := samples.get(key):
                combine = min if name.endswith("_created") else _NOT_SUMMED.get(name, sum)
                sample = sample._replace(value=combine((known.value, sample.value)))
            samples[key] = sample
    for family, samples in families.values():
        family.samples = list(samples.values())
    return [family for family, _ in families.values()]


def counters(families: Iterable[Metric]) -> list[Metric]:
    """Those that must not fall when their process ends."""
    return [family for family in families if family.type in ("counter", "histogram")]


@dataclass(frozen=True)
class _Watched(Collector):
    name: str
    meaning: str
    read: Callable[[], float]

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily if self.name.endswith("_total") else GaugeMetricFamily
        yield family(self.name, self.meaning, value=self.read())


@contextmanager
def open_tracer(endpoint: str | None, sampling_ratio: float) -> Iterator[Tracer]:
    """A tracer that exports over OTLP/HTTP, and flushes when the block ends."""
    if not endpoint:
        yield NoOpTracer()
        return
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio

    from pharia_skill.http_clients import span_exporter

    if not urlsplit(endpoint).path.strip("/"):
        endpoint = f"{endpoint.rstrip('/')}/v1/traces"
    provider = TracerProvider(
        ParentBasedTraceIdRatio(sampling_ratio), Resource.create({"service.name": "pharia-host"})
    )
    provider.add_span_processor(BatchSpanProcessor(span_exporter(endpoint, timeout=5)))
    try:
        yield provider.get_tracer("pharia_host")
    finally:
        provider.shutdown()
