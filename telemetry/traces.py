"""OpenTelemetry spans for a job. Its trace's context rides through the log in `accepted`.

Until `export_to` is called nothing is recorded, and a caller's context is only passed on.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ..schemas.errors import FatalError, Refusal
from ..schemas.jobs import JobState

_PROPAGATOR = TraceContextTextMapPropagator()
_tracer: trace.Tracer = trace.NoOpTracer()


def export_to(endpoint: str) -> Callable[[], None]:
    """Returns the function that sends what is left, at the process's end."""
    global _tracer
    try:
        sdk, export, resources, otlp = (
            import_module(f"opentelemetry.{name}")
            for name in (
                "sdk.trace",
                "sdk.trace.export",
                "sdk.resources",
                "exporter.otlp.proto.http.trace_exporter",
            )
        )
    except ImportError:
        raise FatalError("--otlp-traces-endpoint needs the extra: pip install '.[otel]'") from None
    named = resources.Resource.create({"service.name": "fairlane"})
    resource = named.merge(resources.OTELResourceDetector().detect())
    provider = sdk.TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(
        export.BatchSpanProcessor(otlp.OTLPSpanExporter(endpoint, timeout=3))
    )
    # Not the global one, which would switch on the tracing of libraries that see prompts.
    _tracer = provider.get_tracer("fairlane")
    return provider.shutdown


@contextmanager
def submission(traceparent: str | None, job_id: str) -> Iterator[str | None]:
    """Yields the context for the job to carry."""
    span = _tracer.start_span("submit", _context(traceparent), trace.SpanKind.PRODUCER)
    span.set_attribute("fairlane.job.id", job_id)
    try:
        yield _traceparent(span)
    except Exception as error:
        # Its message could quote the request.
        what = error.code if isinstance(error, Refusal) else type(error).__name__
        span.set_status(trace.StatusCode.ERROR, what)
        raise
    finally:
        span.end()


class AttemptTrace:
    """A job's wait, and one worker's part in it: `run`, which holds `prefill` and `decode`."""

    def __init__(self, job: JobState, worker: str) -> None:
        spec, context = job.spec, _context(job.spec.traceparent)
        labels = {"fairlane.job.id": job.id, "fairlane.lane": spec.lane.value}
        if job.attempt == 1:
            since = int(job.eligible_at * 1e9)
            _tracer.start_span("queue", context, attributes=labels, start_time=since).end()
        labels |= {"fairlane.tenant": spec.tenant, "fairlane.worker": worker}
        self._run = _tracer.start_span("run", context, trace.SpanKind.CONSUMER, labels)
        self._run.set_attribute("fairlane.attempt", job.attempt)
        self._within = trace.set_span_in_context(self._run, context)
        self._phase = _tracer.start_span("prefill", self._within)
        self._is_decoding = False
        # For an upstream's own spans.
        self.parent = _traceparent(self._run)

    def note_token(self) -> None:
        if not self._is_decoding:
            self._phase.end()
            self._phase, self._is_decoding = _tracer.start_span("decode", self._within), True

    def end(self, job: JobState) -> None:
        self._phase.end()
        self._run.set_attribute("fairlane.status", job.status.value)
        self._run.set_attribute("gen_ai.usage.input_tokens", job.prompt_tokens)
        self._run.set_attribute("gen_ai.usage.output_tokens", job.output_tokens)
        if job.error:
            self._run.set_status(trace.StatusCode.ERROR, job.error.code)
        self._run.end()


def _context(traceparent: str | None) -> Context:
    """One that is malformed starts a new trace, as the standard asks."""
    return _PROPAGATOR.extract({"traceparent": traceparent}) if traceparent else Context()


def _traceparent(span: trace.Span) -> str | None:
    if not span.get_span_context().is_valid:
        return None
    carrier: dict[str, str] = {}
    _PROPAGATOR.inject(carrier, trace.set_span_in_context(span, Context()))
    return carrier.get("traceparent")
