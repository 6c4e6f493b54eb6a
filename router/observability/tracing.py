"""OpenTelemetry spans for each answer.

The ingress makes the workers' spans too, from the durations that they report. So all are on one clock, and no worker
needs an exporter.
"""

import time
from typing import Any

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from batonserve.router.dispatch.attempt import Ending
from batonserve.router.observability.latency import Timeline
from batonserve.scaling import DEPLOYMENTS, Deployment


class Tracing:
    def __init__(self, endpoint: str, model: str) -> None:
        self._model = model
        self._tracers = {}
        processor = BatchSpanProcessor(OTLPSpanExporter(endpoint), schedule_delay_millis=1000)
        for name in DEPLOYMENTS:
            provider = TracerProvider(resource=Resource.create({"service.name": f"baton-{name}"}))
            provider.add_span_processor(processor)
            self._tracers[name] = provider.get_tracer("batonserve")

    def __call__(self, timeline: Timeline) -> None:
        now, answer, spent = time.monotonic(), timeline.answer, timeline.answer.prompt_report.spent
        epoch = time.time() - now

        def span(service: Deployment, name: str, parent: Any, start: float, end: float, **facts: Any) -> Any:
            kind = trace.SpanKind.SERVER if service == "ingress" else trace.SpanKind.INTERNAL
            made = self._tracers[service].start_span(name, parent, kind, facts, start_time=int((epoch + start) * 1e9))
            if facts.get("outcome") in ("error", "died"):
                made.set_status(trace.StatusCode.ERROR)
            made.end(int((epoch + end) * 1e9))
            return trace.set_span_in_context(made)

        facts = {
            "gen_ai.request.model": self._model,
            "gen_ai.usage.input_tokens": answer.record.prompt_length,
            "gen_ai.usage.output_tokens": answer.length,
            "cached_tokens": answer.prompt_report.cached_tokens,
        }
        client = TraceContextTextMapPropagator().extract(timeline.parent)
        root = span("ingress", "answer", client, timeline.began, now, outcome=timeline.outcome, **facts)
        ends = [start for start, _ in timeline.attempts[1:]] + [now]
        for (start, attempt), end in zip(timeline.attempts, ends, strict=False):
            worker = attempt.placement.decode.member.report.id
            outcome = (attempt.ending or Ending.DROPPED).name.lower() if end < now else timeline.outcome
            leg = span("decode", "decode", root, start, end, worker=worker, outcome=outcome)
            if spent and timeline.first is not None and start <= timeline.first < end:
                side: Deployment = "prefill" if spent.source else "decode"
                began = start + spent.queue
                computed = began + spent.prefill
                span(side, "queue", leg, start, began, worker=spent.source or worker)
                span(side, "prefill", leg, began, computed, worker=spent.source or worker)
                if spent.source:
                    span("decode", "transfer", leg, computed, computed + spent.transfer, worker=worker)
