{{/* Objects have fixed names: a cluster has one gpuslice, as it has one scheduler of that name. */}}

{{- define "gpuslice.selector" -}}
app.kubernetes.io/name: gpuslice
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Takes (list $ component). */}}
{{- define "gpuslice.metadata" -}}
name: gpuslice-{{ index . 1 }}
namespace: {{ (index . 0).Release.Namespace }}
labels: {{- include "gpuslice.selector" (index . 1) | nindent 2 }}
{{- end }}

{{/* Takes (list $ component). */}}
{{- define "gpuslice.podLabels" -}}
{{ merge (include "gpuslice.selector" (index . 1) | fromYaml) ((index . 0).Values.podLabels | default dict) | toYaml }}
{{- end }}

{{/* Entries for the end of a container's env. */}}
{{- define "gpuslice.extraEnv" -}}
{{ with .Values.extraEnv }}{{ toYaml . }}{{ end }}
{{- end }}

{{/* For both webhook configurations. AKS would otherwise rewrite their selectors, and fight Helm over them. */}}
{{- define "gpuslice.hookAnnotations" -}}
admissions.enforcer/disabled: "true"
{{- if include "gpuslice.certManager" . }}
cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/gpuslice-webhook
{{- end }}
{{- end }}

{{/* Without the vendor's suffix, as in v1.33.4-eks-1. */}}
{{- define "gpuslice.kubernetes" -}}
{{- $version := regexFind "[0-9]+\\.[0-9]+\\.[0-9]+" .Capabilities.KubeVersion.Version | default (printf "%s.0" (trimPrefix "v" .Capabilities.KubeVersion.Version)) }}
{{- if semverCompare "<1.33.0" $version }}
{{- fail (printf "gpuslice needs Kubernetes 1.33 or newer, and this cluster is %s. It relies on matchConditions, admission policies, sidecar containers and details of the kubelet that it has been tested with only from 1.33 on. Upgrade the cluster first." $version) }}
{{- end }}
{{- $version }}
{{- end }}

{{- define "gpuslice.certManager" -}}
{{- if or (eq .Values.tls.mode "cert-manager") (and (eq .Values.tls.mode "auto") (.Capabilities.APIVersions.Has "cert-manager.io/v1")) }}true{{ end }}
{{- end }}

{{/* Values that an earlier release stored lack the key. */}}
{{- define "gpuslice.attach" -}}
{{- if (.Values.attach).enabled }}true{{ end }}
{{- end }}

{{- define "gpuslice.claims" -}}
{{- if (.Values.claims).enabled }}
{{- if semverCompare "<1.34.0" (include "gpuslice.kubernetes" .) }}
{{- fail (printf "claims.enabled needs Kubernetes 1.34 or newer, and this cluster is %s. Upgrade the cluster, or leave the value off." (include "gpuslice.kubernetes" .)) }}
{{- end }}true
{{- end }}
{{- end }}

{{- define "gpuslice.image" -}}
{{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) }}
{{- end }}

{{/* Takes (list $ component values). */}}
{{- define "gpuslice.pod" -}}
{{- $root := index . 0 }}
{{- $values := index . 2 -}}
serviceAccountName: gpuslice-{{ index . 1 }}
priorityClassName: {{ $root.Values.priorityClassName | default "gpuslice" | quote }}
imagePullSecrets: {{ toJson $root.Values.imagePullSecrets }}
nodeSelector: {{ toJson $values.nodeSelector }}
tolerations: {{ toJson $values.tolerations }}
enableServiceLinks: false
{{- end }}

{{/* For the pods of a Deployment. Takes (list $ component). */}}
{{- define "gpuslice.replica" -}}
securityContext:
  runAsNonRoot: true
  {{- /* OpenShift gives each namespace its own IDs, and refuses others. */}}
  {{- if not (include "gpuslice.openShift" (index . 0)) }}
  runAsUser: 65532
  runAsGroup: 65532
  {{- end }}
  seccompProfile: {type: RuntimeDefault}
{{- with (index (index . 0).Values (index . 1)).affinity }}
affinity: {{ toJson . }}
{{- end }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "gpuslice.selector" (index . 1) | nindent 8 }}
{{- end }}

{{- define "gpuslice.locked" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes (list $ command), and expects a port named status. */}}
{{- define "gpuslice.container" -}}
{{- $root := index . 0 -}}
name: {{ index . 1 }}
image: {{ include "gpuslice.image" $root | quote }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
resources: {{ toJson (index $root.Values (index . 1)).resources }}
terminationMessagePolicy: FallbackToLogsOnError
startupProbe:
  httpGet: {path: /healthz, port: status}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 120
readinessProbe:
  httpGet: {path: /readyz, port: status}
  periodSeconds: 2
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /healthz, port: status}
  timeoutSeconds: 10
  failureThreshold: 6
{{- end }}

{{/* Takes (list $ component). */}}
{{- define "gpuslice.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "gpuslice.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "gpuslice.selector" (index . 1) | nindent 6 }}
{{- end }}

{{/* The start of a webhook rule. Takes (list $ path). */}}
{{- define "gpuslice.hook" -}}
sideEffects: None
admissionReviewVersions: [v1]
clientConfig:
  service: {name: gpuslice-webhook, namespace: {{ (index . 0).Release.Namespace }}, path: {{ index . 1 }}, port: 443}
{{- end }}

{{/* A component's service account, with its rules in the cluster and in gpuslice's namespace. Takes (list $ component rules). */}}
{{- define "gpuslice.account" -}}
{{- $namespace := (index . 0).Release.Namespace }}
{{- $name := printf "gpuslice-%s" (index . 1) -}}
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}, namespace: {{ $namespace }}}
{{- range $kind, $rules := index . 2 }}
{{- if $rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {name: {{ $name }}{{ if eq $kind "Role" }}, namespace: {{ $namespace }}{{ end }}}
rules: {{- toYaml $rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {name: {{ $name }}{{ if eq $kind "Role" }}, namespace: {{ $namespace }}{{ end }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ $namespace }}}]
{{- end }}
{{- end }}
{{- end }}
