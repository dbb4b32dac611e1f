{{- range $part, $rules := tpl (.Files.Get "permissions.yaml") . | fromYaml }}
---
{{ include "gpuslice.account" (list $ $part $rules) }}
{{- end }}
{{- range list "kube-scheduler" "volume-scheduler" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpuslice-as-{{ . }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:{{ . }}"}
subjects: [{kind: ServiceAccount, name: gpuslice-scheduler, namespace: {{ $.Release.Namespace }}}]
{{- end }}
