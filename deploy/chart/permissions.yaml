# What each component may do. The scheduler's account also has Kubernetes' own roles for a scheduler.
{{- $selfSigned := not (include "gpuslice.certManager" .) }}
{{- $claims := include "gpuslice.claims" . }}
{{- $attach := include "gpuslice.attach" . }}
webhook:
  ClusterRole:
    {{- if $attach }}
    - {apiGroups: [""], resources: [pods], verbs: [get]}
    {{- end }}
    {{- if $claims }}
    - {apiGroups: [resource.k8s.io], resources: [resourceclaims, resourceclaimtemplates], verbs: [get]}
    {{- end }}
    - {apiGroups: [""], resources: [nodes, resourcequotas], verbs: [list, watch]}
    # To count a namespace's GPU pods against its ResourceQuotas.
    - {apiGroups: [""], resources: [pods], verbs: [list]}
    - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
    {{- if $selfSigned }}
    - apiGroups: [admissionregistration.k8s.io]
      resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
      resourceNames: [gpuslice]
      verbs: [get, patch]
    {{- end }}
  Role:
    - {apiGroups: [""], resources: [configmaps], verbs: [get, list, watch]}
    {{- if $selfSigned }}
    - {apiGroups: [""], resources: [secrets], resourceNames: [gpuslice-self-signed], verbs: [get, patch]}
    {{- end }}
scheduler:
  ClusterRole:
    - {apiGroups: [""], resources: [pods], verbs: [patch]}
    - {apiGroups: [""], resources: [resourcequotas], verbs: [list, watch]}
    - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
    {{- if $claims }}
    - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list, watch, patch]}
    - {apiGroups: [resource.k8s.io], resources: [resourceclaims/status], verbs: [patch]}
    # From Kubernetes 1.36, writing an allocation needs this too.
    - {apiGroups: [resource.k8s.io], resources: [resourceclaims/binding], verbs: [update, patch]}
    {{- end }}
    # For the size of a gang, and for when its members are made.
    - {apiGroups: [scheduling.x-k8s.io, scheduling.volcano.sh], resources: [podgroups], verbs: [get]}
    - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [get]}
    # To mark the inventory of a node that has lost its agent. An admission policy allows nothing else.
    - {apiGroups: [""], resources: [nodes], verbs: [patch]}
    # No such resource exists. The admission policy checks this right before gpuslice's annotations may be written.
    - {apiGroups: [gpuslice.io], resources: [placements], verbs: [write]}
    # Likewise before an attach pod's finalizer is changed, which the scheduler does if its node is gone.
    - {apiGroups: [gpuslice.io], resources: [holders], verbs: [release]}
  Role:
    - {apiGroups: [""], resources: [configmaps], verbs: [get, list, watch, create]}
    - {apiGroups: [""], resources: [configmaps], resourceNames: [gpuslice-last-good-policies, gpuslice-defrag], verbs: [patch]}
    # It reads the agents' reports, for idle shares and before a resize.
    - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, get, list]}
    - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gpuslice-scheduler], verbs: [get, update]}
agent:
  ClusterRole:
    - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
    - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
    # Needed even with nodeTotals off, to remove the totals from the node.
    - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
    - {apiGroups: [""], resources: [events], verbs: [create]}
    - {apiGroups: [""], resources: [namespaces], verbs: [get]}
    {{- if $claims }}
    - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
    - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [get, list, watch, create, patch]}
    {{- end }}
    # To see whether the GPU Operator runs its device plugin.
    - {apiGroups: [apps], resources: [daemonsets], resourceNames: [nvidia-device-plugin-daemonset], verbs: [list, watch]}
    {{- if $attach }}
    - {apiGroups: [""], resources: [pods], verbs: [patch, delete]}
    - {apiGroups: [gpuslice.io], resources: [holders], verbs: [release]}
    {{- end }}
    {{- if ne (toString .Values.agent.mayEvict) "false" }}
    - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
    {{- end }}
  Role:
    - {apiGroups: [""], resources: [configmaps], verbs: [get, list, watch]}
    - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, patch]}
    {{- if include "gpuslice.openShift" . }}
    - {{ include "gpuslice.privilegedRule" . }}
    {{- end }}
