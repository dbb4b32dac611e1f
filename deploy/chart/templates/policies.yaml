{{- $_ := include "gpuslice.kubernetes" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpuslice-default-policy
  namespace: {{ .Release.Namespace }}
  labels: {gpuslice.io/policy: "true"}
data:
  policies.yaml: |
    # Written by Helm from the values `policies` and `settings`.
    {{- range .Values.policies }}
    ---
    {{- toYaml (merge (dict "apiVersion" "gpuslice.io/v1") .) | nindent 4 }}
    {{- end }}
    {{- with .Values.settings }}
    ---
    {{- toYaml (merge (dict "apiVersion" "gpuslice.io/v1" "kind" "Settings") .) | nindent 4 }}
    {{- end }}
{{- if not .Values.priorityClassName }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: gpuslice}
value: 1000000000
description: The components of gpuslice, without which no GPU pod starts.
{{- end }}
