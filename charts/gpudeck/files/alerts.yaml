groups:
  - name: gpudeck
    rules:
      - alert: GpudeckHasNoLeader
        expr: absent(gpudeck_leader == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gpudeck scheduler leads, so no GPU pod is placed. Run gpudeck doctor.
      - alert: GpudeckBindingsFail
        expr: sum(rate(gpudeck_bindings_total{result="failed"}[10m])) > sum(rate(gpudeck_bindings_total{result="bound"}[10m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Most Bindings fail. The scheduler's log says why.
      - alert: GpudeckPodWaitsLong
        expr: max(gpudeck_longest_wait_seconds) > 3600
        for: 5m
        labels: {severity: info}
        annotations:
          summary: A GPU pod has waited for over an hour. Run gpudeck status, and gpudeck explain.
      - alert: GpudeckNodesClosed
        expr: max by (reason) (gpudeck_closed_nodes{reason!~".*nodeSelector"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes take no GPU pods: {{ $labels.reason }}."
      - alert: GpudeckCardOutOfService
        expr: gpudeck_card_in_service == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Card {{ $labels.card }} of {{ $labels.node }} is out of service.
      - alert: GpudeckCardOverbooked
        expr: gpudeck_card_granted_bytes > gpudeck_card_offered_bytes
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Card {{ $labels.card }} of {{ $labels.node }} no longer has all that its pods were
            granted. A process or a pod from outside gpudeck may hold some of it.
      - alert: GpudeckContainerOverShare
        expr: gpudeck_container_over_share == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} uses more GPU memory than its share."
      - alert: GpudeckTeamHasProblems
        expr: max by (team) (gpudeck_team_problems) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Team {{ $labels.team }} does not fit the cluster or the other teams. Run gpudeck teams.
      - alert: GpudeckTeamWaitsWithinGuarantee
        expr: max by (team) (gpudeck_team_waiting_within_guarantee_pods) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Pods of team {{ $labels.team }} wait, though its guarantee has room. Run gpudeck explain.
      - alert: GpudeckGangsRolledBack
        expr: sum(increase(gpudeck_evictions_total{cause="half-bound"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A gang could be bound only in part, and was rolled back. Its GangNotStarted Events say why.
      - alert: GpudeckShapePaused
        expr: max by (shape) (gpudeck_shape_paused) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Nodes of the shape {{ $labels.shape }} did not come, or took no pods. Run gpudeck doctor.
