"""OpenTelemetry traces, which go nowhere unless an endpoint is set."""

from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from opentelemetry.trace import NoOpTracer, Tracer


@contextmanager
def open_tracer(endpoint: str | None, sampling_ratio: float) -> Iterator[Tracer]:
    """A tracer that exports over OTLP/HTTP, and flushes when the block ends."""
    if not endpoint:
        yield NoOpTracer()
        return
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio

    if not urlsplit(endpoint).path.strip("/"):
        endpoint = f"{endpoint.rstrip('/')}/v1/traces"
    provider = TracerProvider(
        ParentBasedTraceIdRatio(sampling_ratio), Resource.create({"service.name": "pharia-host"})
    )
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint, timeout=5)))
    try:
        yield provider.get_tracer("pharia_host")
    finally:
        provider.shutdown()
