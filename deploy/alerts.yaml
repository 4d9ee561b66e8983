# Example rules for Prometheus. Scrape with `honor_labels: true`, so that `namespace` and `container`
# are the workload's and not the daemon's.
groups:
  - name: memtrace
    rules:
      - alert: NativeMemoryKeepsGrowing
        expr: memtrace_growth_bytes_per_second > 10 * 1024
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.workload }} has grown for half an hour. See `memtrace leaks`."
      - alert: NativeMemoryNearLimit
        expr: memtrace_limit_ratio > 0.9 and memtrace_growth_bytes_per_second > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.workload }} is at {{ $value | humanizePercentage }} of its limit, and growing."
      - alert: TracedProcessOomKilled
        expr: memtrace_oom_kills_total > (memtrace_oom_kills_total offset 15m or memtrace_oom_kills_total * 0)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.workload }} was OOM-killed. See `memtrace explain --previous`."
      - alert: MemtraceIsLosingData
        expr: increase(memtrace_lost_total[15m]) > 0 or increase(memtrace_failures_total{kind!="push_attempt"}[15m]) > 0
        labels: {severity: info}
        annotations:
          summary: "memtraced on {{ $labels.instance }} is losing data: {{ $labels.kind }}."
      - alert: MemoryNearLimit
        expr: memtrace_unreclaimable_limit_ratio > 0.9
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.workload }} is at {{ $value | humanizePercentage }} of its limit, without its page cache. See `memtrace explain`."
      - alert: PartOfMemoryKeepsGrowing
        expr: deriv(memtrace_part_bytes{part!~"page_cache|files"}[30m]) > 10 * 1024
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.part }} in {{ $labels.workload }} has grown for an hour. See `memtrace explain --since 1h`."
      - alert: AllocatorKeepsFreedMemory
        expr: >
          memtrace_part_bytes{part="malloc_free"} > 256 * 1024 * 1024
          and memtrace_part_bytes{part="malloc_free"} > ignoring (part) 0.5 * sum without (part) (memtrace_part_bytes)
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "Over half of {{ $labels.workload }} is memory that it has freed. `memtrace explain` says how to get it back."
