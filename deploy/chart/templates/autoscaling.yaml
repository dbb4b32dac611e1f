{{- if (.Values.autoscaling).nodeGroups }}
{{- if .Values.agent.nodeTotals }}
{{- fail "autoscaling.nodeGroups and agent.nodeTotals are both set, so an autoscaler would add two nodes for one pod. Set agent.nodeTotals to false." }}
{{- end }}
# Placeholder pods have a namespace of their own, so that the right to create them gives no access to gpuslice's accounts.
apiVersion: v1
kind: Namespace
metadata:
  name: gpuslice-placeholders
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gpuslice-scheduler, namespace: gpuslice-placeholders}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gpuslice-scheduler, namespace: gpuslice-placeholders}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuslice-scheduler}
subjects: [{kind: ServiceAccount, name: gpuslice-scheduler, namespace: {{ .Release.Namespace }}}]
{{- end }}
