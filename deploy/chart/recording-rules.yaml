# `kubectl gpuslice report` reads these. Keep them in one group and in this order, at any interval up to 5m.
# `last_over_time(x[1ms])` is what this evaluation recorded. A plain `x` could be from before Prometheus restarted.
groups:
  - name: gpuslice-report
    interval: 30s  # a pod's time is known to about this, or to the scrape interval if that is longer
    rules:
      # Time goes by the scrapes of a node's agent, so a gap is counted once the agent is back, and never before.
      - record: gpuslice:node_scraped:timestamp_seconds
        expr: max by (node) (timestamp(gpuslice_card_memory_granted_bytes))
      - record: gpuslice:node_step:seconds
        expr: |
          gpuslice:node_scraped:timestamp_seconds
            - max_over_time(gpuslice:node_scraped:timestamp_seconds[1h] offset 1ms) > 0

      # Only a node's newest scrape counts, since the series of a replaced agent may linger.
      - record: gpuslice:pod_granted:cards
        expr: |
          max by (node, uuid, uid, namespace, pod, workload, model, labels) (
            gpuslice_pod_granted_cards
              and timestamp(gpuslice_pod_granted_cards) == on (node) group_left gpuslice:node_scraped:timestamp_seconds
          )
      # A pod that is first seen after a gap is not charged for the gap.
      - record: gpuslice:pod_step:seconds
        expr: |
          (
            group by (node, uuid, uid) (last_over_time(gpuslice:pod_granted:cards[1ms]))
              and on (uid) last_over_time(gpuslice:pod_granted:cards[1h] offset 1ms)
          ) * on (node) group_left last_over_time(gpuslice:node_step:seconds[1ms])
          or
          group by (node, uuid, uid) (last_over_time(gpuslice:pod_granted:cards[1ms])) * on (node) group_left () (
            last_over_time(gpuslice:node_step:seconds[1ms]) < 3 * quantile_over_time(0.5, gpuslice:node_step:seconds[3h])
              or quantile_over_time(0.5, gpuslice:node_step:seconds[3h]) and last_over_time(gpuslice:node_step:seconds[1ms])
          )
      # The queue is empty for a namespace that has none, and "?" where no extender has said.
      - record: gpuslice:namespace_queue:info
        expr: |
          group by (namespace, queue) (topk by (namespace) (1, timestamp(gpuslice_namespace_queue_info)))
          or on (namespace) (
            group by (namespace) (gpuslice:pod_granted:cards)
              and on () gpuslice_extender_leader == 1 unless on () gpuslice_queue_waiting_pods
          )
          or on (namespace) label_replace(group by (namespace) (gpuslice:pod_granted:cards), "queue", "?", "", "")

      # Each sample is what was added since the one before, so sum_over_time gives a total.
      - record: gpuslice:workload_granted:card_seconds
        expr: |
          sum by (namespace, workload, model, labels) (
            last_over_time(gpuslice:pod_granted:cards[1ms])
              * on (node, uuid, uid) group_left last_over_time(gpuslice:pod_step:seconds[1ms])
          ) * on (namespace) group_left (queue) last_over_time(gpuslice:namespace_queue:info[1ms])
      # A reading of use stands for at most 10 minutes of a gap.
      - record: gpuslice:workload_used:card_seconds
        expr: |
          sum by (namespace, workload, model, labels) (
            last_over_time(gpuslice:pod_granted:cards[1ms]) ^ 0
              * on (node, uuid, uid) group_left max by (node, uuid, uid) (
                gpuslice_pod_used_cards
                  and timestamp(gpuslice_pod_used_cards) == on (node) group_left gpuslice:node_scraped:timestamp_seconds
              )
              * on (node, uuid, uid) group_left clamp_max(last_over_time(gpuslice:pod_step:seconds[1ms]), 600)
          ) * on (namespace) group_left (queue) last_over_time(gpuslice:namespace_queue:info[1ms])
      # The part of what was granted whose use is known.
      - record: gpuslice:workload_measured:card_seconds
        expr: |
          sum by (namespace, workload, model, labels) (
            last_over_time(gpuslice:pod_granted:cards[1ms])
              * on (node, uuid, uid) group_left clamp_max(last_over_time(gpuslice:pod_step:seconds[1ms]), 600)
            and on (node, uuid, uid)
              timestamp(gpuslice_pod_used_cards) == on (node) group_left gpuslice:node_scraped:timestamp_seconds
          ) * on (namespace) group_left (queue) last_over_time(gpuslice:namespace_queue:info[1ms])

      - record: gpuslice:container_memory_granted:bytes
        expr: |
          max by (namespace, pod, container, uuid) (
            gpuslice_container_memory_granted_bytes
              and timestamp(gpuslice_container_memory_granted_bytes) == on (node) group_left gpuslice:node_scraped:timestamp_seconds
          ) * on (namespace, pod) group_left (workload)
            group by (namespace, pod, workload) (topk by (namespace, pod) (1, last_over_time(gpuslice:pod_granted:cards[1ms])))
      - record: gpuslice:workload_memory_granted_bytes:max
        expr: |
          max by (namespace, workload, container) (
            sum without (uuid) (last_over_time(gpuslice:container_memory_granted:bytes[1ms]))
          )
      - record: gpuslice:workload_compute_granted_ratio:max
        expr: |
          max by (namespace, workload, container) (
            sum without (uuid) (
              last_over_time(gpuslice:container_memory_granted:bytes[1ms]) ^ 0 * ignoring (workload) group_left
                max by (namespace, pod, container, uuid) (gpuslice_container_compute_granted_ratio)
            )
          )
      # A request is split over the container's cards, so its fullest card decides how large it must be.
      - record: gpuslice:container_split:ratio
        expr: |
          last_over_time(gpuslice:container_memory_granted:bytes[1ms]) / ignoring (uuid) group_left
            sum without (uuid) (last_over_time(gpuslice:container_memory_granted:bytes[1ms])) > 0
      # The range takes in the scrapes between two evaluations, and a pod's last ones.
      - record: gpuslice:workload_memory_used_bytes:max
        expr: |
          max by (namespace, workload, container) (
            max by (namespace, pod, container, uuid) (max_over_time(gpuslice_container_memory_used_bytes[5m]))
              / ignoring (workload) group_right last_over_time(gpuslice:container_split:ratio[5m])
          )
      - record: gpuslice:workload_compute_used_ratio:max
        expr: |
          max by (namespace, workload, container) (
            max by (namespace, pod, container, uuid) (max_over_time(gpuslice_container_compute_used_ratio[5m]))
              / ignoring (workload) group_right last_over_time(gpuslice:container_split:ratio[5m])
          )
