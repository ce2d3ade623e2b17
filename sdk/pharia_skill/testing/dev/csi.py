"""A CSI that forwards every call to a running host."""

import os
import warnings
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any, ClassVar

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter, SpanExportResult

from ...csi.spans import describe_request, describe_result
from ...csi.wire import OPERATIONS, Json, JsonCsi
from ...http_clients import span_exporter
from .client import Client, CsiClient


class _Relay(SpanExporter):
    """A provider cannot drop a processor, so its one processor gets a replaceable exporter."""

    def __init__(self, exporter: SpanExporter) -> None:
        self.exporter = exporter

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        return self.exporter.export(spans)

    def shutdown(self) -> None:
        self.exporter.shutdown()


class DevCsi(JsonCsi):
    """Calls the host at `PHARIA_KERNEL_ADDRESS`, or else the one on the default port.

    Tools are those of `namespace`, by default `local`. Spans are exported if
    `OTEL_EXPORTER_OTLP_ENDPOINT` is set.
    """

    # OpenTelemetry has one provider for the process, so the exporter is process-wide too.
    _relay: ClassVar[_Relay | None] = None

    def __init__(self, namespace: str | None = None, project: str | None = None) -> None:
        self.client: CsiClient = Client()
        self._namespace = namespace or "local"
        if project is not None:
            warnings.warn(
                "DevCsi ignores `project`, since PhariaStudio is a hosted service. "
                "Set OTEL_EXPORTER_OTLP_ENDPOINT to export traces.",
                stacklevel=2,
            )
        if os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") and self.existing_exporter() is None:
            self.set_span_exporter(span_exporter())

    @classmethod
    def provider(cls) -> TracerProvider:
        """The process's tracer provider, which is installed if there is none."""
        if not isinstance(trace.get_tracer_provider(), TracerProvider):
            trace.set_tracer_provider(TracerProvider())
        provider = trace.get_tracer_provider()
        assert isinstance(provider, TracerProvider)
        return provider

    @classmethod
    def set_span_exporter(cls, exporter: SpanExporter) -> None:
        """Send spans to `exporter`, in place of any that was set before."""
        if DevCsi._relay is None:
            DevCsi._relay = _Relay(exporter)
            cls.provider().add_span_processor(SimpleSpanProcessor(DevCsi._relay))
        DevCsi._relay.exporter = exporter

    @classmethod
    def existing_exporter(cls) -> SpanExporter | None:
        return DevCsi._relay.exporter if DevCsi._relay else None

    def _call(self, name: str, body: Json) -> Json:
        if OPERATIONS[name].namespaced:
            body = {"namespace": self._namespace} | ({} if body is None else {"requests": body})
        return self.client.run(name, body)

    def _events(self, name: str, body: Json) -> Generator[tuple[str, Json], None, None]:
        return self.client.stream(name, body)

    def _run_batch(self, name: str, requests: Sequence[Any]) -> list[Any]:
        requests = list(requests)
        label, attributes = describe_request(name, requests[0] if len(requests) == 1 else None)
        with trace.get_tracer(__name__).start_as_current_span(label, attributes=attributes) as span:
            results = super()._run_batch(name, requests)
            if len(results) == 1:
                span.set_attributes(describe_result(results[0]))
            return results

    def _decoded(self, name: str, request: object) -> Generator[Any, None, None]:
        label, attributes = describe_request(name, request)
        span = trace.get_tracer(__name__).start_span(label, attributes=attributes)
        with span, closing(super()._decoded(name, request)) as events:
            for event in events:
                span.set_attributes(describe_result(event))
                yield event
