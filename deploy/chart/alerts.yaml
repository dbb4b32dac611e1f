groups:
  - name: gpuslice
    rules:
      - alert: GpusliceWebhookDown
        expr: absent(up{job="gpuslice", container="webhook"} == 1)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No gpuslice webhook answers, so new GPU pods are refused.
          description: Run `kubectl gpuslice doctor`, and read the events and logs of the gpuslice-webhook pods.
      - alert: GpusliceNoScheduler
        expr: absent(gpuslice_extender_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No gpuslice scheduler is the leader with a complete ledger, so new GPU pods stay pending.
          description: Run `kubectl gpuslice doctor`, and read the logs of both containers of the gpuslice-scheduler pods.
      - alert: GpusliceAgentDown
        expr: max by (node) (up{job="gpuslice", container="agent"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The gpuslice agent on {{ $labels.node }} does not answer.
          description: No GPU container can start there. Read the log of that node's gpuslice-agent pod.
      - alert: GpusliceCardUnhealthy
        expr: min by (node, uuid) (gpuslice_card_healthy) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Card {{ $labels.uuid }} on {{ $labels.node }} is unhealthy and takes no new pods.
          description: Find the fault with `kubectl gpuslice doctor`. Move the card's pods, then reset or replace it.
      - alert: GpusliceContainerOverShare
        expr: |
          max by (namespace, pod, container, uuid) (
            gpuslice_container_memory_used_bytes / gpuslice_container_memory_granted_bytes
          ) > 1.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} uses {{ $value | humanizePercentage }} of its GPU memory."
          description: "Other pods on its card may run out of memory. Raise its request, make it use less, or set `enforce: evict` in its policy."
      - alert: GpuslicePodsWaiting
        expr: max by (reason) (gpuslice_waiting_longest_seconds{reason!="gated"}) > 1800
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A GPU pod has waited for {{ $value | humanizeDuration }} ({{ $labels.reason }}).
          description: Find it with `kubectl gpuslice pods -A`. `kubectl gpuslice why POD` names the change that would let it run.
      - alert: GpusliceCapacityStranded
        expr: |
          sum by (model) (max by (model, cause) (gpuslice_fleet_memory_stranded_bytes))
            / max by (model) (gpuslice_fleet_memory_grantable_bytes) > 0.25
          and on () sum(gpuslice_waiting_pods{reason!="gated"}) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Pods wait while {{ $value | humanizePercentage }} of the memory of {{ $labels.model }} cards is free but unusable.
          description: The dashboard shows what ran out. Lower the requests for that, or raise its limit in a CardPolicy.
      - alert: GpuslicePolicyInvalid
        expr: max by (configmap) (gpuslice_policy_error_info)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The policies in ConfigMap {{ $labels.configmap }} are not in force as written.
          description: Its InvalidPolicy event names the line to fix. Its last good version applies meanwhile, if it had one.
      - alert: GpusliceCertificateExpiring
        expr: min(gpuslice_certificate_expiry_timestamp_seconds) - time() < 14 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The gpuslice webhook's certificate has {{ $value | humanizeDuration }} left.
          description: Renewal is overdue, and GPU pods are refused once it expires. Read the webhook's log, and cert-manager's Certificate if you use it.
      - alert: GpusliceAdmissionSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(gpuslice_admission_duration_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The gpuslice webhook delays the creation of pods by up to {{ $value | humanizeDuration }}.
          description: Give it more CPU with webhook.resources, or raise webhook.replicas.
      - alert: GpusliceAdmissionFailing
        expr: sum(increase(gpuslice_admission_failures_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The gpuslice webhook's own code failed on an admission request.
          description: Its log has the traceback. Report that as a bug, with the manifest.
      - alert: GpusliceBindsFailing
        expr: |
          sum(rate(gpuslice_bind_duration_seconds_count{outcome="failed"}[5m]))
            / sum(rate(gpuslice_bind_duration_seconds_count[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of gpuslice's binds fail."
          description: The pods' FailedScheduling events and the extender's log give the cause. Check the API server, and webhooks on pods/binding.
      - alert: GpusliceAllocateRefused
        expr: sum by (node) (increase(gpuslice_allocate_duration_seconds_count{outcome="refused"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.node }} refused a container its card, which fails the pod.
          description: The pod's status and the agent's log give the cause. Fix that, and create the pod again.
      - alert: GpusliceEvictionBlocked
        expr: sum by (node) (rate(gpuslice_evictions_total{outcome="blocked"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.node }} cannot evict a pod that is over its share.
          description: The pod's EvictionBlocked event says why. Loosen its disruption budget, or delete it.
