apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
leaderElection:
  leaderElect: true
  resourceName: gpuslice-scheduler
  resourceNamespace: {{ .Release.Namespace }}
  leaseDuration: 12s
  renewDeadline: 9s
  retryPeriod: 1s
clientConnection: {qps: 500, burst: 1000}
# Sampling happens before the extender is asked, and could hide the only node that fits.
percentageOfNodesToScore: 100
podInitialBackoffSeconds: 1
# Any event has it try again each pod that an extender refused. While those back off, new pods go first.
podMaxBackoffSeconds: 16
profiles:
  {{- range $profile := ternary (list "gpuslice" "gpuslice-claims") (list "gpuslice") (not (empty (include "gpuslice.claims" .))) }}
  - schedulerName: {{ $profile }}
    plugins:
      {{- if eq $profile "gpuslice-claims" }}
      multiPoint:
        # The extender allocates these pods' ResourceClaims.
        disabled: [{name: DynamicResources}]
      {{- end }}
      score:
        # These spread pods over nodes, against the extender's packing.
        disabled: [{name: NodeResourcesFit}, {name: NodeResourcesBalancedAllocation}]
    pluginConfig:
      # Only the extender checks gpuslice's resources, including the slot. The scheduler would not retry a pod
      # when the slot came back, because its check of a changed node does not skip ignored resources.
      - name: NodeResourcesFit
        args: {ignoredResourceGroups: [gpuslice.io, init.gpuslice.io]}
  {{- end }}
extenders:
  # Without managedResources it is asked about every pod of this scheduler, also those without a GPU.
  - urlPrefix: http://127.0.0.1:8900
    filterVerb: filter?detail=true  # adds amounts and pod names for the node that came nearest to fitting
    prioritizeVerb: prioritize
    bindVerb: bind
    preemptVerb: preempt
    weight: 1
    httpTimeout: 35s  # longer than the extender waits for a Binding
    nodeCacheCapable: true
    # Otherwise a failed bind falls through to kube-scheduler's default binder, and the pod has no placement.
    ignorable: false
