# The first rule expects the scrape job to be named "tensorway".
groups:
  - name: tensorway
    rules:
      - alert: TensorwayNodeDown
        expr: up{job="tensorway"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer, so its share of the keys misses."
      - alert: TensorwayEtcdUnreachable
        expr: tensorway_etcd_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach etcd, so it cannot follow the membership or restart."
      - alert: TensorwayChecksumFailures
        expr: increase(tensorway_checksum_failures_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} found damaged values. Check its memory, disk and network."
      - alert: TensorwayDiskErrors
        expr: increase(tensorway_disk_errors_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The disk of {{ $labels.instance }} is full or failing. The node's log has the cause."
      - alert: TensorwayDiskStalled
        expr: tensorway_disk_stalled == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The disk of {{ $labels.instance }} does not answer, so its values are unavailable."
      - alert: TensorwayDiskTooSlow
        expr: rate(tensorway_spills_dropped_total[10m]) > 0.25 * rate(tensorway_spills_total[10m])
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} drops over a fifth of its spills, since puts outrun its disk."
      - alert: TensorwayIndexFull
        expr: >-
          sum without (tier) (tensorway_keys) > 0.98 * tensorway_max_keys
          and sum without (tier) (tensorway_used_bytes) < 0.8 * sum without (tier) (tensorway_capacity_bytes)
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} runs out of keys before room. Raise --max-keys."
