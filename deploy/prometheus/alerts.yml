# Every coordinator reports the whole fleet's backlog and workers, so those are combined with `max`.
groups:
  - name: evalq
    rules:
      - alert: EvalqNoCoordinator
        expr: absent(evalq_workers)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No coordinator is up and reaching the database, so no trial is dispatched or taken back.

      - alert: EvalqNoWorkers
        expr: sum(evalq_backlog_trials) > 0 and max(evalq_workers) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Trials are waiting and no worker is alive.

      - alert: EvalqLaneNotServed
        expr: |
          max by (lane) (evalq_backlog_trials) > 0
          unless on (lane) label_replace(
            rate(messaging_client_consumed_messages_total[10m]) > 0, "lane", "$1", "messaging_destination_name", "(.*)"
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No worker takes trials from {{ $labels.lane }}. They are full, or lack its key or its sandbox.

      - alert: EvalqLongWait
        expr: max by (lane) (evalq_backlog_oldest_wait_seconds) > 6 * 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A trial in {{ $labels.lane }} has waited for over 6 hours.

      - alert: EvalqWorkersFull
        expr: |
          (
            sum(evalq_worker_trials) / sum(evalq_worker_trial_slots) > 0.95
            or sum(evalq_worker_sandboxes) / sum(evalq_worker_sandbox_slots) > 0.95
          )
          and sum(evalq_backlog_trials) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: The workers are full and trials are waiting. More workers would help.

      - alert: EvalqTrialsErroring
        expr: |
          sum(rate(evalq_trials_finished_total{state="errored"}[10m])) / sum(rate(evalq_trials_finished_total[10m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of trials end in an error.

      - alert: EvalqLeasesExpiring
        expr: sum(increase(evalq_leases_expired_total[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Workers keep dying, or losing the database, while they hold trials.

      - alert: EvalqModelThrottled
        expr: |
          sum by (gen_ai_provider_name) (rate(gen_ai_client_operation_duration_seconds_count{error_type="429"}[5m]))
          / sum by (gen_ai_provider_name) (rate(gen_ai_client_operation_duration_seconds_count[5m])) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.gen_ai_provider_name }} throttles over 20% of requests. Set its requests_per_minute."

      - alert: EvalqModelSlow
        expr: |
          histogram_quantile(0.95, sum by (le, gen_ai_request_model) (rate(gen_ai_client_operation_duration_seconds_bucket[10m])))
          > 320
        for: 15m
        labels: {severity: info}
        annotations:
          summary: Over 5% of requests to {{ $labels.gen_ai_request_model }} take more than 320 s.

      - alert: EvalqSpendHigh
        expr: sum(increase(evalq_model_cost_total[1h])) > 100
        labels: {severity: warning}
        annotations:
          summary: Models cost over 100 in the last hour.

      - alert: EvalqSandboxesSlow
        expr: histogram_quantile(0.95, sum by (le, kind) (rate(evalq_sandbox_start_duration_seconds_bucket[10m]))) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of {{ $labels.kind }} sandboxes take more than 10 s to start.

      - alert: EvalqToolFailing
        expr: |
          sum by (gen_ai_tool_name) (rate(evalq_tool_duration_seconds_count{outcome="error"}[10m]))
          / sum by (gen_ai_tool_name) (rate(evalq_tool_duration_seconds_count[10m])) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Nearly every call to {{ $labels.gen_ai_tool_name }} fails, so the tool may be broken.

      - alert: EvalqScorerCallsRefused
        expr: sum(rate(evalq_scorer_calls_total{outcome="refused"}[10m])) / sum(rate(evalq_scorer_calls_total[10m])) > 0.5
        for: 15m
        labels: {severity: info}
        annotations:
          summary: Most calls to run_scorer are past their limit, so agents are wasting turns.
