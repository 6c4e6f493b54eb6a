"""The alert rules, under Prometheus's own evaluator."""

import json
import subprocess
from pathlib import Path

import pytest
import yaml

RULES = Path(__file__).parents[2] / "deploy/alerts.yaml"
READY = 'baton_worker_info{worker="%s",state="ready",rank="0"}'
HEALTHY = {
    'up{job="baton"}': "1x30",
    'baton_wanted_replicas{role="decode"}': "2x30",
    'baton_wanted_replicas{role="ingress"}': "1x30",
    READY % "a": "1x30",
    READY % "b": "1x30",
    "baton_problems": "0x30",
    "baton_exact": "1x30",
    'baton_worker_faulty{worker="a"}': "0x30",
    'baton_audits_total{outcome="agreed"}': "0+5x30",
    'baton_audits_total{outcome="undecided"}': "0x30",
    'baton_resumes_total{cause="died"}': "3x30",
    'vllm:request_success_total{finished_reason="stop"}': "0+1000x30",
    'vllm:request_success_total{finished_reason="error"}': "0+1x30",
    "vllm:time_to_first_token_seconds_count": "0+1000x30",
    "baton_late_first_tokens_total": "0+50x30",
    "vllm:kv_cache_usage_perc": "0.95x30",
    "vllm:num_preemptions_total": "7x30",
    'baton_worker_disk_failures_total{worker="a"}': "2x30",
}
TROUBLES = {
    "BatonUnreachable": {'up{job="baton"}': "0x30"},
    "BatonNoReadyWorker": {READY % "a": "1", READY % "b": "1"},
    "BatonWorkersMissing": {READY % "b": "1"},
    "BatonReplicaProblem": {"baton_problems": "1x30"},
    "BatonNotExact": {"baton_exact": "0x30"},
    "BatonWorkerFaulty": {'baton_worker_faulty{worker="a"}': "0x20 1x10"},
    "BatonAuditUndecided": {'baton_audits_total{outcome="undecided"}': "0x10 1x20"},
    "BatonWorkersDying": {'baton_resumes_total{cause="died"}': "0x20 4x10"},
    "BatonAnswersFailing": {'vllm:request_success_total{finished_reason="error"}': "0+50x30"},
    "BatonFirstTokensLate": {"baton_late_first_tokens_total": "0+200x30"},
    "BatonKVCacheFull": {"vllm:num_preemptions_total": "0+5x30"},
    "BatonDiskCacheFailing": {'baton_worker_disk_failures_total{worker="a"}': "0+1x30"},
}


def case(changes, firing):
    samples = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
    check = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "25m", "exp_samples": samples}
    series = [{"series": name, "values": values} for name, values in (HEALTHY | changes).items()]
    return {"interval": "1m", "input_series": series, "promql_expr_test": [check]}


@pytest.mark.slow
def test_each_trouble_fires_its_own_alert_and_health_fires_none(tmp_path):
    assert [rule["alert"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]] == list(TROUBLES)
    cases = [case({}, []), *(case(changes, [name]) for name, changes in TROUBLES.items())]
    (tmp_path / "cases.yaml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": cases}))
    command = ["promtool", "test", "rules", tmp_path / "cases.yaml"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
