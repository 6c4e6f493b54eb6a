"""Metrics, spans, the request log and `baton status`, on a real split cluster."""

import json
import re
import secrets
import signal
import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from served import BATON, ENVIRONMENT, baton, eventually
from tiny import prompt

from batonserve.bench.workloads.traces import read_trace


def scrape(served):
    return [
        sample
        for family in text_string_to_metric_families(served.http.get("/metrics").text)
        for sample in family.samples
    ]


def total(served, name, **labels):
    return sum(s.value for s in scrape(served) if s.name == name and labels.items() <= s.labels.items())


@pytest.mark.usefixtures("one_decoder")
def test_metrics_count_what_happened_and_the_dashboard_and_the_alerts_ask_for_nothing_else(featured):
    times = "request_queue_time request_prefill_time time_to_first_token e2e_request_latency inter_token_latency"
    names = [f"vllm:{name}_seconds_count" for name in times.split()]
    names += ["vllm:prompt_tokens_total", "vllm:prefix_cache_hits_total", "vllm:request_success_total"]
    names += ["baton_transfer_seconds_count"]
    eventually(featured.clean)
    before, generated = [total(featured, name) for name in names], featured.total("generated_tokens")
    salt = secrets.token_hex(4)
    featured.complete(prompt(100), max_tokens=9, ignore_eos=True, cache_salt=salt)
    assert [total(featured, name) - old for name, old in zip(names, before, strict=True)] == [
        1,
        1,
        1,
        1,
        8,
        100,
        0,
        1,
        1,
    ]
    assert eventually(lambda: total(featured, "vllm:generation_tokens_total") == generated + 9)
    again = featured.complete(prompt(100), max_tokens=1, cache_salt=salt).usage.prompt_tokens_details.cached_tokens
    assert total(featured, "vllm:prefix_cache_hits_total") == before[6] + again > before[6]
    assert total(featured, "baton_wanted_replicas", role="decode") == 2
    assert eventually(lambda: total(featured, "baton_worker_info", role="decode") == 2)
    assert featured.http.get("/metrics", headers={"authorization": ""}).status_code == 401

    deploy = Path(__file__).parents[3] / "deploy"
    queries = "".join((deploy / name).read_text() for name in ("grafana.json", "alerts.yaml"))
    asked = set(re.findall(r"(?:baton_|vllm:)\w+", queries))
    assert len(asked) > 20 and asked <= {sample.name for sample in scrape(featured)}
    assert {sample.labels["model_name"] for sample in scrape(featured)} == {featured.model}


def test_the_access_log_has_a_line_for_each_request_but_not_for_polls(featured):
    def lines():
        return [line.split(" ", 2)[2] for line in featured.log_files("ingress")[0].read_text().splitlines()]

    featured.http.get("/v1/responses/resp_" + "ab" * 16, headers={"authorization": "Bearer wrong"})
    featured.http.get("/health")
    featured.http.get("/a%0Ab?c=d")
    list(featured.complete(prompt(7), True, max_tokens=3, ignore_eos=True, n=2))
    eventually(lambda: "prompt_tokens=7 " in lines()[-1])
    assert [re.sub(r" [\d.]+s", "", line) for line in lines()[-3:]] == [
        '::1 "GET /v1/responses/resp_ababababababa" 401',
        '::1 "GET /a%0Ab" 404 key="key-1"',
        '::1 "POST /v1/completions" 200 key="key-1" prompt_tokens=7 generated_tokens=6 finish=length',
    ]


def test_spans_of_all_three_deployments_join_the_clients_trace(featured, collector):
    trace, parent = secrets.token_hex(16), secrets.token_hex(8)
    body = {"prompt": prompt(100), "max_tokens": 5, "ignore_eos": True, "cache_salt": trace}
    featured.http.post("/v1/completions", json=body, headers={"traceparent": f"00-{trace}-{parent}-01"})

    def ours():
        found = {span.name: (service, span) for service, span in collector.spans if span.trace_id.hex() == trace}
        return len(found) == 5 and found

    spans = {name: span for name, (_, span) in eventually(ours).items()}
    names = {span.span_id.hex(): name for name, span in spans.items()} | {parent: "client"}
    assert {name: (service, names[span.parent_span_id.hex()]) for name, (service, span) in ours().items()} == {
        "answer": ("baton-ingress", "client"),
        "decode": ("baton-decode", "answer"),
        "queue": ("baton-prefill", "decode"),
        "prefill": ("baton-prefill", "decode"),
        "transfer": ("baton-decode", "decode"),
    }
    assert spans["prefill"].attributes[0].value.string_value == featured.workers("prefill")[0]["id"]
    times = [spans[name].start_time_unix_nano for name in ("answer", "queue", "prefill", "transfer")]
    times += [spans[name].end_time_unix_nano for name in ("transfer", "answer")]
    assert times == sorted(times)
    assert featured.http.post("/v1/completions", json=body, headers={"traceparent": "<rubbish>"}).status_code == 200


def test_the_request_log_has_no_text_and_can_be_planned_for(featured):
    for text in ("zanzibar" * 80, "zanzibar" * 81, "Zanzibar" * 80):
        featured.complete(text, max_tokens=3, ignore_eos=True)
    eventually(lambda: [each.prompt for each in read_trace(featured.request_log, None, timed=True)[-2:]] == [648, 640])
    assert "anzibar" not in featured.request_log.read_text()
    first, longer, other = read_trace(featured.request_log, None, timed=True)[-3:]
    assert (first.prompt, first.output, longer.prompt) == (640, 3, 648)
    assert len(first.prefixes) == 1 and first.prefixes == longer.prefixes != other.prefixes
    report = json.loads(baton("plan", featured.request_log, "--fleet", "1+1", "--no-autoscale", "--json").stdout)
    assert report["fleets"][0]["output_tokens_per_second"] > 0


def test_status_goes_on_until_ctrl_c(featured):
    command = [
        "env",
        "--default-signal=INT",
        *BATON,
        "status",
        "--watch",
        "--url",
        featured.url,
    ]  # a background job ignores it
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as watch:
        pictures = (line for line in watch.stdout if line.startswith("Wanted"))
        assert [next(pictures), next(pictures)] == ["Wanted: 1 prefill, 2 decode and 1 ingress\n"] * 2
        watch.send_signal(signal.SIGINT)
        assert "Traceback" not in watch.communicate(timeout=60)[1]
