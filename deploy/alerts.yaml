# Prometheus's alert rules for one Baton cluster, scraped as the job "baton". Name this file in `rule_files`.
groups:
  - name: baton
    rules:
      - alert: BatonUnreachable
        expr: absent(up{job="baton"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No ingress answers /metrics. It is down or hung, or refuses Prometheus's key.

      - alert: BatonNoReadyWorker
        expr: count(baton_wanted_replicas) unless count(baton_worker_info{state=~"ready|sleeping"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No worker takes requests. See `baton status`.

      - alert: BatonWorkersMissing
        expr: count(baton_worker_info{state=~"ready|sleeping", rank="0"}) < sum(baton_wanted_replicas{role!="ingress"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Fewer workers are ready than are wanted. They are drained, cannot start, or have no card.

      - alert: BatonReplicaProblem
        expr: baton_problems > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A replica is faulty, or cannot start, load its weights or read the API keys. `baton status` has the cause.

      - alert: BatonNotExact
        expr: baton_exact == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Workers differ in their weights or numerics, so an answer depends on where it is computed.

      - alert: BatonWorkerFaulty
        expr: baton_worker_faulty == 1
        labels: {severity: critical}
        annotations:
          summary: An audit has found a worker's bits wrong, and has drained it. Take its card out of service.

      - alert: BatonAuditUndecided
        expr: sum(increase(baton_audits_total{outcome="undecided"}[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: An answer came out otherwise in an audit, and no worker could be blamed. The ingress's log has more.

      - alert: BatonWorkersDying
        expr: sum(increase(baton_resumes_total{cause="died"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Requests have lost their worker. They went on elsewhere; its log has the cause.

      - alert: BatonAnswersFailing
        expr: >
          sum(rate(vllm:request_success_total{finished_reason="error"}[5m]))
          > 0.01 * sum(rate(vllm:request_success_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of the answers end with an error.

      - alert: BatonFirstTokensLate
        expr: >
          sum(rate(baton_late_first_tokens_total[5m]))
          > 0.1 * sum(rate(vllm:time_to_first_token_seconds_count[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 10% of the first tokens miss prefill.first_token_ms. Add workers, or raise the bounds.

      - alert: BatonKVCacheFull
        expr: >
          avg(vllm:kv_cache_usage_perc) > 0.9
          and sum(rate(vllm:num_preemptions_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The KV caches are full, and answers are being preempted. Add workers.

      - alert: BatonDiskCacheFailing
        expr: sum by (worker) (rate(baton_worker_disk_failures_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A worker cannot read or write its disk cache, and computes those prefixes instead.
