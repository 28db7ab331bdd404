groups:
  - name: kvconductor
    rules:
      - alert: KvConductorDown
        expr: up{job="kvconductor"} == 0 or absent(up{job="kvconductor"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A conductor does not answer. With none left, requests are routed by load alone.
      - alert: KvConductorNotReady
        expr: kv_conductor_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is still replaying."
      - alert: KvConductorStreamDown
        expr: kv_conductor_stream_connected == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "No connection to {{ $labels.instance_id }} at {{ $labels.endpoint }}."
          description: Check the engine and its URL, or unregister it.
      - alert: KvConductorStreamLagging
        expr: kv_conductor_stream_lag_seconds > 5
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The events of {{ $labels.instance_id }} wait to be applied."
          description: Give the conductor more CPU, or split the fleet.
      - alert: KvConductorLosingBatches
        expr: sum by (job, instance) (increase(kv_conductor_event_seq_gap_messages_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Batches of events were lost for good, so some blocks are not reported.
          description: Enable replay in the engines and their registrations, or raise buffer_steps.
      - alert: KvConductorUnusableEvents
        expr: sum by (job, instance) (rate(kv_conductor_events_total{status=~"parse_error|apply_error"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Events cannot be used. The status page says whose, and why.
      - alert: KvConductorNoHits
        expr: >-
          sum by (job, instance) (rate(kv_conductor_queries_total{result="hit"}[15m])) == 0
          and sum by (job, instance) (rate(kv_conductor_queries_total[15m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Queries arrive, but none matches. The status page says why.
      - alert: KvConductorSlowQueries
        expr: >-
          histogram_quantile(0.99,
          sum by (job, instance, le) (rate(kv_conductor_query_duration_seconds_bucket[5m]))) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than 1% of queries spend over 10 ms in the index.
      - alert: KvConductorEtcdAway
        expr: kv_conductor_etcd_away == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A replica cannot reach etcd, so it refuses registration changes.
      - alert: KvConductorSnapshotsFail
        expr: kv_conductor_snapshot_failing == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot save its state."
          description: Make room in state_dir, and check that it can be written.
      - alert: KvConductorMembersNotRestored
        expr: kv_conductor_unrestored_members > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} saved registrations cannot be followed. The status page says why."
      - alert: KvConductorReplayNeverEnds
        expr: kv_conductor_stream_replay_seconds > 30
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The replay of {{ $labels.instance_id }} does not end, so its answers are out of date."
      - alert: KvConductorReplayUnanswered
        expr: kv_conductor_stream_replay_unanswered == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance_id }} is up, but its replay socket does not answer."
          description: Check replay_endpoint in the engine and in its registration.
      - alert: KvConductorRefusingClients
        expr: rate(kv_conductor_http_limit_hits_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "HTTP clients keep running into {{ $labels.limit }}."
          description: Find the client, or raise the setting.
      - alert: KvConductorGatewayEngineDown
        expr: kv_conductor_gateway_engine_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The gateway gets no answer from {{ $labels.engine }}."
      - alert: KvConductorGatewayRequestsFail
        expr: >-
          sum by (job, instance) (rate(kv_conductor_gateway_requests_total{status=~"5.."}[5m]))
          / sum by (job, instance) (rate(kv_conductor_gateway_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of the gateway's requests fail.
