# Each case is healthy at 40 minutes and not at 80. Run with `promtool test rules`.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - series: evalq_workers
        values: 1x40 stale
    alert_rule_test:
      - {alertname: EvalqNoCoordinator, eval_time: 40m, exp_alerts: []}
      - alertname: EvalqNoCoordinator
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No coordinator is up and reaching the database, so no trial is dispatched or taken back.

  - interval: 1m
    input_series:
      - series: evalq_workers
        values: 0x80
      - series: evalq_backlog_trials{lane="a"}
        values: 0x40 5x39
    alert_rule_test:
      - {alertname: EvalqNoWorkers, eval_time: 40m, exp_alerts: []}
      - alertname: EvalqNoWorkers
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Trials are waiting and no worker is alive.

  - interval: 1m
    input_series:
      - series: evalq_backlog_trials{lane="a"}
        values: 5x80
      - series: evalq_backlog_trials{lane="idle"}
        values: 0x80
      - series: messaging_client_consumed_messages_total{messaging_destination_name="a"}
        values: 0+10x40 400+0x39
      - series: messaging_client_consumed_messages_total{messaging_destination_name="b"}
        values: 0+10x80
    alert_rule_test:
      - {alertname: EvalqLaneNotServed, eval_time: 40m, exp_alerts: []}
      - alertname: EvalqLaneNotServed
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning, lane: a}
            exp_annotations:
              summary: No worker takes trials from a. They are full, or lack its key or its sandbox.

  - interval: 1m
    input_series:
      - series: evalq_backlog_oldest_wait_seconds{lane="a", instance="one"}
        values: 18000+60x80
      - series: evalq_backlog_oldest_wait_seconds{lane="a", instance="two"}
        values: 18000+60x80
    alert_rule_test:
      - {alertname: EvalqLongWait, eval_time: 40m, exp_alerts: []}
      - alertname: EvalqLongWait
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning, lane: a}
            exp_annotations:
              summary: A trial in a has waited for over 6 hours.

  - interval: 1m
    input_series:
      - series: evalq_backlog_trials{lane="a"}
        values: 5x80
      - series: evalq_worker_trials
        values: 8x80
      - series: evalq_worker_trial_slots
        values: 64x80
      - series: evalq_worker_sandboxes
        values: 4x40 8x39
      - series: evalq_worker_sandbox_slots
        values: 8x80
    alert_rule_test:
      - {alertname: EvalqWorkersFull, eval_time: 40m, exp_alerts: []}
      - alertname: EvalqWorkersFull
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations:
              summary: The workers are full and trials are waiting. More workers would help.

  - interval: 1m
    input_series:
      - series: evalq_trials_finished_total{state="completed"}
        values: 0+100x80
      - series: evalq_trials_finished_total{state="errored"}
        values: 0+1x40 50+10x39
    alert_rule_test:
      - {alertname: EvalqTrialsErroring, eval_time: 40m, exp_alerts: []}
      - alertname: EvalqTrialsErroring
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Over 5% of trials end in an error.

  - interval: 1m
    input_series:
      - series: evalq_leases_expired_total
        values: 0x27 8x12 9+1x39
    alert_rule_test:
      - {alertname: EvalqLeasesExpiring, eval_time: 40m, exp_alerts: []}
      - alertname: EvalqLeasesExpiring
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Workers keep dying, or losing the database, while they hold trials.

  - interval: 1m
    input_series:
      - series: gen_ai_client_operation_duration_seconds_count{gen_ai_provider_name="local", gen_ai_request_model="small"}
        values: 0+100x80
      - series: gen_ai_client_operation_duration_seconds_count{gen_ai_provider_name="local", gen_ai_request_model="small", error_type="429"}
        values: 0+5x40 250+50x39
    alert_rule_test:
      - {alertname: EvalqModelThrottled, eval_time: 40m, exp_alerts: []}
      - alertname: EvalqModelThrottled
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning, gen_ai_provider_name: local}
            exp_annotations:
              summary: local throttles over 20% of requests. Set its requests_per_minute.

  - interval: 1m
    input_series:
      - series: gen_ai_client_operation_duration_seconds_bucket{gen_ai_provider_name="local", gen_ai_request_model="small", le="320"}
        values: 0+10x40 405+5x39
      - series: gen_ai_client_operation_duration_seconds_bucket{gen_ai_provider_name="local", gen_ai_request_model="small", le="640"}
        values: 0+10x80
      - series: gen_ai_client_operation_duration_seconds_bucket{gen_ai_provider_name="local", gen_ai_request_model="small", le="+Inf"}
        values: 0+10x80
    alert_rule_test:
      - {alertname: EvalqModelSlow, eval_time: 40m, exp_alerts: []}
      - alertname: EvalqModelSlow
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: info, gen_ai_request_model: small}
            exp_annotations:
              summary: Over 5% of requests to small take more than 320 s.

  - interval: 1m
    input_series:
      - series: evalq_model_cost_total
        values: 0+1x40 45+5x39
    alert_rule_test:
      - {alertname: EvalqSpendHigh, eval_time: 40m, exp_alerts: []}
      - alertname: EvalqSpendHigh
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Models cost over 100 in the last hour.

  - interval: 1m
    input_series:
      - series: evalq_sandbox_start_duration_seconds_bucket{kind="docker", le="10"}
        values: 0+10x40 405+5x39
      - series: evalq_sandbox_start_duration_seconds_bucket{kind="docker", le="20"}
        values: 0+10x80
      - series: evalq_sandbox_start_duration_seconds_bucket{kind="docker", le="+Inf"}
        values: 0+10x80
    alert_rule_test:
      - {alertname: EvalqSandboxesSlow, eval_time: 40m, exp_alerts: []}
      - alertname: EvalqSandboxesSlow
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning, kind: docker}
            exp_annotations:
              summary: Over 5% of docker sandboxes take more than 10 s to start.

  - interval: 1m
    input_series:
      - series: evalq_tool_duration_seconds_count{gen_ai_tool_name="hint", outcome="ok"}
        values: 0+10x40 400+0x39
      - series: evalq_tool_duration_seconds_count{gen_ai_tool_name="hint", outcome="error"}
        values: 0+10x80
    alert_rule_test:
      - {alertname: EvalqToolFailing, eval_time: 40m, exp_alerts: []}
      - alertname: EvalqToolFailing
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning, gen_ai_tool_name: hint}
            exp_annotations:
              summary: Nearly every call to hint fails, so the tool may be broken.

  - interval: 1m
    input_series:
      - series: evalq_scorer_calls_total{outcome="granted"}
        values: 0+10x80
      - series: evalq_scorer_calls_total{outcome="refused"}
        values: 0+1x40 60+20x39
    alert_rule_test:
      - {alertname: EvalqScorerCallsRefused, eval_time: 40m, exp_alerts: []}
      - alertname: EvalqScorerCallsRefused
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations:
              summary: Most calls to run_scorer are past their limit, so agents are wasting turns.
