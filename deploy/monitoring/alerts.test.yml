# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: a fleet at zero is fine until there is work
    interval: 1m
    input_series:
      - {series: 'fairlane_workers{model_name="m", instance="a"}', values: 0x40}
      - {series: 'fairlane_workers_needed{model_name="m", instance="a"}', values: 0x19 2x20}
    alert_rule_test:
      - {eval_time: 25m, alertname: FairlaneNoWorkers}
      - {eval_time: 40m, alertname: FairlaneTooFewWorkers}
      - eval_time: 35m
        alertname: FairlaneNoWorkers
        exp_alerts:
          - exp_labels: {severity: critical, model_name: m}
            exp_annotations: {summary: m has work and no worker that takes it.}
  - name: two replicas raise one alert, with one replica's figure
    interval: 1m
    input_series:
      - {series: 'fairlane_workers{model_name="m", instance="a"}', values: 2x20}
      - {series: 'fairlane_workers{model_name="m", instance="b"}', values: 2x20}
      - {series: 'fairlane_workers_needed{model_name="m", instance="a"}', values: 3x20}
      - {series: 'fairlane_workers_needed{model_name="m", instance="b"}', values: 3x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: FairlaneTooFewWorkers
        exp_alerts:
          - exp_labels: {severity: warning, model_name: m}
            exp_annotations: {summary: m needs 3 workers to meet its deadlines.}
  - name: a batch that stays behind raises one alert until it ends, and one that catches up none
    interval: 1m
    input_series:
      - series: 'fairlane_batch_slack_seconds{model_name="m", tenant="t", batch="late", instance="a"}'
        values: 60x4 -900x15 stale
      - series: 'fairlane_batch_slack_seconds{model_name="m", tenant="t", batch="late", instance="b"}'
        values: 60x4 -900x15 stale
      - series: 'fairlane_batch_slack_seconds{model_name="m", tenant="t", batch="ok", instance="a"}'
        values: 60x4 -30x7 60x12
    alert_rule_test:
      - {eval_time: 12m, alertname: FairlaneBatchIsLate}
      - eval_time: 18m
        alertname: FairlaneBatchIsLate
        exp_alerts:
          - exp_labels: {severity: warning, model_name: m, tenant: t, batch: late}
            exp_annotations: {summary: late of t is expected to miss its deadline.}
      - {eval_time: 23m, alertname: FairlaneBatchIsLate}
