{{- /* Takes (list $ name labels). */}}
{{- define "gpuslice.monitoring" -}}
name: {{ index . 1 }}
namespace: {{ (index . 0).Release.Namespace }}
labels: {{ merge dict (index . 2 | default dict) (include "gpuslice.selector" "monitoring" | fromYaml) | toJson }}
{{- end }}
{{- /* Values that an earlier release stored have none of these keys. */}}
{{- $monitoring := .Values.monitoring | default dict }}
{{- $monitor := $monitoring.podMonitor | default dict }}
{{- $alerts := $monitoring.alerts | default dict }}
{{- $dashboard := $monitoring.dashboard | default dict }}
{{- if $monitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "gpuslice.monitoring" (list . "gpuslice" $monitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpuslice}
  podMetricsEndpoints:
    - port: status
      path: /metrics
      {{- with $monitor.interval }}
      interval: {{ quote . }}
      {{- end }}
      # A GPU container's series keep its namespace, pod and container labels, and do not get the agent's.
      honorLabels: true
      relabelings:
        - {action: replace, targetLabel: job, replacement: gpuslice}
        - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
{{- end }}
{{- if $alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "gpuslice.monitoring" (list . "gpuslice" $alerts.labels) | nindent 2 }}
{{- $groups := list }}
{{- range list "alerts.yaml" "recording-rules.yaml" }}
{{- $groups = concat $groups ($.Files.Get . | fromYaml).groups }}
{{- end }}
spec: {{- dict "groups" $groups | toYaml | nindent 2 }}
{{- end }}
{{- if $dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "gpuslice.monitoring" (list . "gpuslice-dashboard" ($dashboard.labels | default (dict "grafana_dashboard" "1"))) | nindent 2 }}
data:
  gpuslice.json: | {{- .Files.Get "dashboard.json" | nindent 4 }}
{{- end }}
