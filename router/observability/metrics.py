"""The whole cluster's reports in Prometheus's format. Any ingress can give them, so one target is enough."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from batonserve.messages import WorkerReport
from batonserve.router.registry.ingress_report import BOUNDS, TIMES, IngressReport
from batonserve.scaling import Counts

_WORKER_GAUGES = {
    "load_score": "Estimated milliseconds of work ahead",
    "running": "Requests in its steps",
    "waiting": "Its other requests",
    "queued_tokens": "Prompt tokens that it has yet to compute",
    "blocks_held": "KV blocks that cannot be evicted",
    "blocks_total": "KV blocks",
}
_WORKER_COUNTERS = {
    "prefill_tokens": "Prompt tokens computed",
    "generated_tokens": "Tokens generated",
    "busy_seconds": "Time in steps",
    "kv_bytes_received": "KV read from other workers",
    "swap_restored_tokens": "Tokens whose KV came back from host memory",
    "migrated_requests": "Requests taken over with their KV",
    "preemptions": "Sequences that lost their blocks",
    "drafted_tokens": "Drafted tokens that were verified",
    "accepted_tokens": "Those of them that were right",
}
_INGRESS_COUNTERS = {
    "prompt_tokens": "Prompt tokens of the answers that began",
    "cached_tokens": "Those of them that a cache had",
    "late_first_tokens": "Answers that missed the first-token objective",
    "deferrals": "Answers that were made to wait for slack",
}


@dataclass(frozen=True)
class Scrape:
    workers: list[WorkerReport]
    ingresses: list[IngressReport]
    wanted: Counts

    def collect(self) -> Iterator[Metric]:
        wanted = GaugeMetricFamily("baton_wanted_replicas", "What the autoscaler asks for", labels=["role"])
        for name, count in self.wanted.items():
            wanted.add_metric([name], count)
        states = GaugeMetricFamily("baton_worker_info", "1 for each worker", labels=["worker", "role", "state", "host"])
        for worker in self.workers:
            states.add_metric([worker.id, worker.role, worker.state, worker.host], 1)
        yield from (wanted, states)
        for kind, fields in ((GaugeMetricFamily, _WORKER_GAUGES), (CounterMetricFamily, _WORKER_COUNTERS)):
            for field, meaning in fields.items():
                family = kind(f"baton_worker_{field}", meaning, labels=["worker", "role"])
                for worker in self.workers:
                    family.add_metric([worker.id, worker.role], getattr(worker, field))
                yield family
        yield from self._of_ingresses()

    def _of_ingresses(self) -> Iterator[Metric]:
        streams = GaugeMetricFamily("baton_streams", "Answers under way", labels=["ingress"])
        answers = CounterMetricFamily("baton_answers", "Answers that ended", labels=["ingress", "outcome"])
        resumes = CounterMetricFamily("baton_resumes", "Moves to another worker", labels=["ingress", "cause"])
        counters = {n: CounterMetricFamily(f"baton_{n}", m, labels=["ingress"]) for n, m in _INGRESS_COUNTERS.items()}
        times = {n: HistogramMetricFamily(f"baton_{n}_seconds", m, labels=["ingress"]) for n, m in TIMES.items()}
        for report in self.ingresses:
            streams.add_metric([report.id], report.streams)
            for family, counts in ((answers, report.outcomes), (resumes, {"died": 0} | report.resumes)):
                for label, count in counts.items():
                    family.add_metric([report.id, label], count)
            for name, family in counters.items():
                family.add_metric([report.id], getattr(report, name))
            for name, histogram in times.items():
                found = report.times[name]
                buckets = zip([*map(str, BOUNDS), "+Inf"], itertools.accumulate(found.counts), strict=True)
                histogram.add_metric([report.id], list(buckets), found.total)
        yield from (streams, answers, resumes, *counters.values(), *times.values())
