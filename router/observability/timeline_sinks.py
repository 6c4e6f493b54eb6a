"""Where each answer's timeline is written: the request log and traces, if the settings ask for them."""

from batonserve.router.observability.latency import TimelineSink
from batonserve.router.observability.request_log import RequestLog
from batonserve.settings import Settings


def timeline_sinks(settings: Settings) -> list[TimelineSink]:
    sinks: list[TimelineSink] = []
    if settings.request_log:
        sinks.append(RequestLog(settings.request_log, settings.secret))
    if settings.otlp_traces_endpoint:
        from batonserve.router.observability.tracing import Tracing

        sinks.append(Tracing(settings.otlp_traces_endpoint, settings.model_names[0]))
    return sinks
