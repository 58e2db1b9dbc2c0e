# gputrace's recording and alert rules. Name this file under rule_files in prometheus.yml.
# Each long expression is increase(), plus the first value of a series that is new, which increase() leaves out.
groups:
- name: gputrace-requests
  rules:
  - record: gputrace:requests:rate5m
    expr: sum by (service_name, gputrace_model, gputrace_action) (((max_over_time(gputrace_requests_total[5m]) unless
      gputrace_requests_total offset 5m unless resets(gputrace_requests_total[5m]) > 0) and on (job, instance) (gputrace_start_time_seconds
      offset 5m or last_over_time(gputrace_start_time_seconds[5m]) > time() - 300) or increase(gputrace_requests_total[5m])))
      / 300
  - record: gputrace:request_errors:ratio_rate5m
    expr: sum by (service_name, gputrace_model, gputrace_action) (((max_over_time(gputrace_requests_total{gputrace_result=~"failed"}[5m])
      unless gputrace_requests_total{gputrace_result=~"failed"} offset 5m unless resets(gputrace_requests_total{gputrace_result=~"failed"}[5m])
      > 0) and on (job, instance) (gputrace_start_time_seconds offset 5m or last_over_time(gputrace_start_time_seconds[5m])
      > time() - 300) or increase(gputrace_requests_total{gputrace_result=~"failed"}[5m]))) / 300 / (gputrace:requests:rate5m
      > 0)
  - record: gputrace:request_duration_seconds:p99_5m
    expr: histogram_quantile(0.99, sum by (le, service_name, gputrace_model, gputrace_action) (((max_over_time(gputrace_request_duration_seconds_bucket[5m])
      unless gputrace_request_duration_seconds_bucket offset 5m unless resets(gputrace_request_duration_seconds_bucket[5m])
      > 0) and on (job, instance) (gputrace_start_time_seconds offset 5m or last_over_time(gputrace_start_time_seconds[5m])
      > time() - 300) or increase(gputrace_request_duration_seconds_bucket[5m])))) > 0
  - record: gputrace:request_duration_seconds:p99_limit
    expr: clamp_min(3 * quantile_over_time(0.5, gputrace:request_duration_seconds:p99_5m[6h] offset 15m), 0.1)
  - alert: GputraceRequestsFailing
    expr: gputrace:request_errors:ratio_rate5m > 0.05 and gputrace:requests:rate5m * 300 * gputrace:request_errors:ratio_rate5m
      >= 5
    for: 2m
    labels:
      severity: critical
    annotations:
      summary: '{{ $labels.service_name }} {{ $labels.gputrace_action }}: {{ $value | humanizePercentage }} of requests
        failed in five minutes'
      description: '`gputrace report` lists failures by type, with trace ids.'
  - alert: GputraceRequestsSlow
    expr: gputrace:request_duration_seconds:p99_5m > gputrace:request_duration_seconds:p99_limit and gputrace:requests:rate5m
      * 300 >= 100
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.service_name }} {{ $labels.gputrace_action }}: the p99 of requests is {{ $value | humanizeDuration
        }}'
      description: The panels Time by cause and Who waited behind whom say where the time goes.
- name: gputrace-tasks
  rules:
  - record: gputrace:tasks:rate5m
    expr: sum by (service_name, gputrace_model, gputrace_action) (((max_over_time(gputrace_tasks_total[5m]) unless gputrace_tasks_total
      offset 5m unless resets(gputrace_tasks_total[5m]) > 0) and on (job, instance) (gputrace_start_time_seconds offset
      5m or last_over_time(gputrace_start_time_seconds[5m]) > time() - 300) or increase(gputrace_tasks_total[5m]))) /
      300
  - record: gputrace:task_errors:ratio_rate5m
    expr: sum by (service_name, gputrace_model, gputrace_action) (((max_over_time(gputrace_tasks_total{gputrace_result=~"failed"}[5m])
      unless gputrace_tasks_total{gputrace_result=~"failed"} offset 5m unless resets(gputrace_tasks_total{gputrace_result=~"failed"}[5m])
      > 0) and on (job, instance) (gputrace_start_time_seconds offset 5m or last_over_time(gputrace_start_time_seconds[5m])
      > time() - 300) or increase(gputrace_tasks_total{gputrace_result=~"failed"}[5m]))) / 300 / (gputrace:tasks:rate5m
      > 0)
  - record: gputrace:task_duration_seconds:p99_5m
    expr: histogram_quantile(0.99, sum by (le, service_name, gputrace_model, gputrace_action) (((max_over_time(gputrace_task_duration_seconds_bucket[5m])
      unless gputrace_task_duration_seconds_bucket offset 5m unless resets(gputrace_task_duration_seconds_bucket[5m])
      > 0) and on (job, instance) (gputrace_start_time_seconds offset 5m or last_over_time(gputrace_start_time_seconds[5m])
      > time() - 300) or increase(gputrace_task_duration_seconds_bucket[5m])))) > 0
  - record: gputrace:task_duration_seconds:p99_limit
    expr: clamp_min(3 * quantile_over_time(0.5, gputrace:task_duration_seconds:p99_5m[6h] offset 15m), 0.1)
  - alert: GputraceTasksFailing
    expr: gputrace:task_errors:ratio_rate5m > 0.05 and gputrace:tasks:rate5m * 300 * gputrace:task_errors:ratio_rate5m
      >= 5
    for: 2m
    labels:
      severity: critical
    annotations:
      summary: '{{ $labels.service_name }} {{ $labels.gputrace_model }} {{ $labels.gputrace_action }}: {{ $value | humanizePercentage
        }} of tasks failed in five minutes'
      description: '`gputrace report` lists failures by type, with trace ids.'
  - alert: GputraceTasksSlow
    expr: gputrace:task_duration_seconds:p99_5m > gputrace:task_duration_seconds:p99_limit and gputrace:tasks:rate5m *
      300 >= 100
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.service_name }} {{ $labels.gputrace_model }} {{ $labels.gputrace_action }}: the p99 of tasks
        is {{ $value | humanizeDuration }}'
      description: The panels Time by cause and Who waited behind whom say where the time goes.
- name: gputrace
  rules:
  - record: gputrace:cause_time_seconds:rate5m
    expr: sum by (service_name, gputrace_model, gputrace_action, gputrace_cause_kind) (((max_over_time(gputrace_cause_time_seconds_total[5m])
      unless gputrace_cause_time_seconds_total offset 5m unless resets(gputrace_cause_time_seconds_total[5m]) > 0) and
      on (job, instance) (gputrace_start_time_seconds offset 5m or last_over_time(gputrace_start_time_seconds[5m]) > time()
      - 300) or increase(gputrace_cause_time_seconds_total[5m]))) / 300
  - record: gputrace:queue_depth:sum
    expr: sum by (service_name, gputrace_model, gputrace_action) (gputrace_queue_depth)
  - record: gputrace:dropped:rate5m
    expr: sum by (service_name, gputrace_destination) (((max_over_time(gputrace_dropped_total[5m]) unless gputrace_dropped_total
      offset 5m unless resets(gputrace_dropped_total[5m]) > 0) and on (job, instance) (gputrace_start_time_seconds offset
      5m or last_over_time(gputrace_start_time_seconds[5m]) > time() - 300) or increase(gputrace_dropped_total[5m])))
      / 300
  - alert: GputraceQueueGrowing
    expr: gputrace:queue_depth:sum >= 10 and deriv(gputrace:queue_depth:sum[5m]) > 0.001
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.service_name }} {{ $labels.gputrace_model }} {{ $labels.gputrace_action }}: {{ $value }} tasks
        are queued, and more arrive than are taken'
      description: The panels Busy executors and Who waited behind whom say what holds the workers.
  - alert: GputraceWorkStuck
    expr: sum by (host_name, service_name, gputrace_model, gputrace_action) (gputrace_stuck_tasks) > 0
    for: 1m
    labels:
      severity: critical
    annotations:
      summary: '{{ $labels.service_name }} {{ $labels.gputrace_model }} {{ $labels.gputrace_action }} makes no progress
        on {{ $labels.host_name }}'
      description: '`gputrace top` on that host shows the line at which it is stuck.'
  - alert: GputraceTelemetryLost
    expr: gputrace:dropped:rate5m > 0
    for: 1m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.service_name }}: spans are not reaching {{ $labels.gputrace_destination }}'
      description: The program's log gives the reason. Metrics still count the lost tasks.
  - alert: GputraceMetricsAbsent
    expr: count by (service_name) (last_over_time({__name__=~"gputrace_start_time_seconds|gputrace_tasks_total"}[1h]))
      unless count by (service_name) ({__name__=~"gputrace_start_time_seconds|gputrace_tasks_total"}) or absent_over_time({__name__=~"gputrace_start_time_seconds|gputrace_tasks_total"}[1h])
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: No metrics from {{ or $labels.service_name "any service" }}
      description: It has ended, or its metrics do not arrive. None of gputrace's other alerts can fire for it.
