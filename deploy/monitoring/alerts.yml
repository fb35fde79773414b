# Every API replica reports the whole deployment, so series are joined with max. Refusals alone are
# each replica's own, and are summed.
groups:
  - name: fairlane
    rules:
      - alert: FairlaneDown
        expr: absent(fairlane_broker_up)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No API replica can be scraped.
      - alert: FairlaneBrokerUnavailable
        expr: fairlane_broker_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write to Kafka, and refuses jobs."
      - alert: FairlaneReplicaIsBehind
        expr: fairlane_log_lag_seconds > 2
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is behind in reading the log, and is not ready."
      - alert: FairlaneWrongFileStore
        expr: fairlane_file_store_ok == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not have the deployment's file store."
      - alert: FairlaneNoWorkers
        expr: >-
          max by (model_name) (fairlane_workers) == 0
          and max by (model_name) (fairlane_workers_needed) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }} has work and no worker that takes it."
      - alert: FairlaneTooFewWorkers
        expr: >-
          max by (model_name) (fairlane_workers_needed)
          > (max by (model_name) (fairlane_workers) > 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} needs {{ $value }} workers to meet its deadlines."
      - alert: FairlaneChatIsSlow
        expr: >-
          histogram_quantile(0.95, max by (model_name, le)
          (rate(vllm:time_to_first_token_seconds_bucket{lane="interactive"}[5m]))) > 2.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One chat in twenty on {{ $labels.model_name }} waits over 2.5 s for a token."
      - alert: FairlaneJobsExpire
        expr: >-
          max by (model_name, lane)
          (increase(fairlane_jobs_ended_total{code="ttl_expired"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Jobs keep expiring in the {{ $labels.lane }} lane. See `fairlane status`."
      - alert: FairlaneBatchIsLate
        expr: min by (model_name, tenant, batch) (fairlane_batch_slack_seconds) < 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.batch }} of {{ $labels.tenant }} is expected to miss its deadline."
      - alert: FairlaneQueueIsFull
        expr: >-
          sum by (model_name, lane)
          (rate(fairlane_refusals_total{reason=~"capacity|backpressure|queued_tokens"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.lane }} lane of {{ $labels.model_name }} is turning jobs away."
      - alert: FairlaneDeadLetters
        expr: max by (model_name) (increase(fairlane_jobs_ended_total{code="dead_letter"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: A job was given up for crashing workers. See `fairlane dead-letters list`.
      - alert: FairlaneLaneLeftPaused
        expr: max by (lane) (fairlane_lane_paused) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.lane }} lane has been paused for an hour."
