"""The whole cluster's reports in Prometheus's format. Any ingress can give them, so one target is enough.

A metric has vLLM's name wherever it means the same.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from batonserve.messages import WorkerReport
from batonserve.router.registry.ingress_report import BOUNDS, TIMES, IngressReport, Usage
from batonserve.scaling import Counts

KeyUsage = tuple[str, str, Usage]
"""With the names of the API key and the ingress."""
_Table = dict[str, tuple[str, str]]
"""For each metric, the field of a report that has its value, and its meaning."""

_WORKER_GAUGES: _Table = {
    "vllm:num_requests_running": ("running", "Requests in its steps"),
    "vllm:num_requests_waiting": ("waiting", "Its other requests"),
    "vllm:kv_cache_usage_perc": ("kv_usage", "The share of its KV blocks that cannot be evicted, from 0 to 1"),
    "baton_worker_load_score": ("load_score", "Estimated milliseconds of work ahead"),
    "baton_worker_queued_tokens": ("queued_tokens", "Prompt tokens that it has yet to compute"),
    "baton_worker_blocks_held": ("blocks_held", "KV blocks that cannot be evicted"),
    "baton_worker_blocks_total": ("blocks_total", "KV blocks"),
    "baton_worker_faulty": ("is_faulty", "1 if an audit has found its bits wrong, and has drained it"),
}
_WORKER_COUNTERS: _Table = {
    "vllm:generation_tokens": ("generated_tokens", "Tokens generated"),
    "vllm:num_preemptions": ("preemptions", "Sequences that lost their blocks"),
    "vllm:spec_decode_num_draft_tokens": ("drafted_tokens", "Drafted tokens that were verified"),
    "vllm:spec_decode_num_accepted_tokens": ("accepted_tokens", "Those of them that were right"),
    "baton_deferrals": ("deferrals", "Late prompts that gave way to others"),
} | {
    f"baton_worker_{field}": (field, meaning)
    for field, meaning in {
        "prefill_tokens": "Prompt tokens computed",
        "busy_seconds": "Time in steps",
        "kv_bytes_received": "KV read from other workers",
        "swap_restored_tokens": "Tokens whose KV came back from host memory",
        "disk_restored_tokens": "Tokens that the disk cache saved from being computed",
        "disk_bytes_read": "KV read from the disk cache",
        "disk_bytes_written": "KV written to it",
        "disk_failures": "Its files that could not be read or written",
        "migrated_requests": "Requests taken over with their KV",
    }.items()
}
_INGRESS_COUNTERS: _Table = {
    "vllm:prompt_tokens": ("prompt_tokens", "Prompt tokens of the answers that began"),
    "vllm:prefix_cache_queries": ("prompt_tokens", "The same"),
    "vllm:prefix_cache_hits": ("cached_tokens", "Those of them that a cache had"),
    "baton_late_first_tokens": ("late_first_tokens", "Answers that missed the first-token objective"),
}
_KEY_COUNTERS: _Table = {
    "baton_key_requests": ("requests", "An API key's requests"),
    "baton_key_refused": ("refused", "Its further requests, which were beyond its limits"),
    "baton_key_prompt_tokens": ("prompt_tokens", "Its prompts' tokens"),
    "baton_key_cached_tokens": ("cached_tokens", "Those of them that a cache had"),
    "baton_key_generated_tokens": ("generated_tokens", "Its answers' tokens"),
}
_HISTOGRAMS = {
    "vllm:request_queue_time_seconds": "queue",
    "vllm:request_prefill_time_seconds": "prefill",
    "baton_transfer_seconds": "transfer",
    "vllm:time_to_first_token_seconds": "first_token",
    "vllm:inter_token_latency_seconds": "inter_token",
    "vllm:e2e_request_latency_seconds": "end_to_end",
}
_FINISHED_REASONS = {name: name for name in ("stop", "length", "abort", "error")}
_FINISHED_REASONS |= {"tool_calls": "stop", "cancelled": "abort"}


@dataclass(frozen=True)
class Scrape:
    model: str
    workers: list[WorkerReport]
    ingresses: list[IngressReport]
    wanted: Counts
    usage: list[KeyUsage]
    is_exact: bool
    problems: int

    def collect(self) -> Iterator[Metric]:
        for family in itertools.chain(self._of_cluster(), self._of_reports(), self._of_answers()):
            for sample in family.samples:
                sample.labels["model_name"] = self.model
            yield family

    def _of_cluster(self) -> Iterator[Metric]:
        wanted = GaugeMetricFamily("baton_wanted_replicas", "What the autoscaler asks for", labels=["role"])
        for name, count in self.wanted.items():
            wanted.add_metric([name], count)
        labels = ["worker", "role", "state", "host", "rank"]
        states = GaugeMetricFamily("baton_worker_info", "1 for each worker", labels=labels)
        for worker in self.workers:
            states.add_metric([worker.id, worker.role, worker.state, worker.host, str(worker.rank)], 1)
        yield from (wanted, states)
        yield GaugeMetricFamily("baton_exact", "1 if every worker gives the same bits", self.is_exact)
        yield GaugeMetricFamily("baton_problems", "Those that `baton status` lists", self.problems)

    def _of_reports(self) -> Iterator[Metric]:
        workers = [([worker.id, worker.role], worker) for worker in self.workers]
        yield from _families(GaugeMetricFamily, _WORKER_GAUGES, ["worker", "role"], workers)
        yield from _families(CounterMetricFamily, _WORKER_COUNTERS, ["worker", "role"], workers)
        ingresses = [([report.id], report) for report in self.ingresses]
        streams = {"baton_streams": ("streams", "Answers under way")}
        yield from _families(GaugeMetricFamily, streams, ["ingress"], ingresses)
        yield from _families(CounterMetricFamily, _INGRESS_COUNTERS, ["ingress"], ingresses)
        keys = [([name, ingress], usage) for name, ingress, usage in self.usage]
        yield from _families(CounterMetricFamily, _KEY_COUNTERS, ["key", "ingress"], keys)

    def _of_answers(self) -> Iterator[Metric]:
        ended = CounterMetricFamily("vllm:request_success", "Answers that ended", labels=["ingress", "finished_reason"])
        resumes = CounterMetricFamily("baton_resumes", "Moves to another worker", labels=["ingress", "cause"])
        audits = CounterMetricFamily("baton_audits", "Answers computed again as a check", labels=["ingress", "outcome"])
        for report in self.ingresses:
            reasons = Counter(dict.fromkeys(_FINISHED_REASONS.values(), 0))
            for outcome, count in report.outcomes.items():
                reasons[_FINISHED_REASONS[outcome]] += count
            for family, counts in ((ended, reasons), (resumes, {"died": 0} | report.resumes), (audits, report.audits)):
                for label, count in counts.items():
                    family.add_metric([report.id, label], count)
        yield from (ended, resumes, audits)
        for name, time in _HISTOGRAMS.items():
            histogram = HistogramMetricFamily(name, TIMES[time], labels=["ingress"])
            for report in self.ingresses:
                found = report.times[time]
                buckets = zip([*map(str, BOUNDS), "+Inf"], itertools.accumulate(found.counts), strict=True)
                histogram.add_metric([report.id], list(buckets), found.total)
            yield histogram


def _families(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    table: _Table,
    labels: list[str],
    reports: Sequence[tuple[list[str], object]],
) -> Iterator[Metric]:
    """Each report comes with the values of its labels."""
    for name, (field, meaning) in table.items():
        family = kind(name, meaning, labels=labels)
        for values, report in reports:
            family.add_metric(values, getattr(report, field))
        yield family
