{{/* What a pod of ours needs to run on each GPU node and reach all of its cards, however the node hands them over. */}}

{{/* Takes (list $ component). */}}
{{- define "gpuslice.gpuNodePod" -}}
{{- $root := index . 0 }}
{{- $agent := $root.Values.agent -}}
{{ include "gpuslice.pod" (list $root (index . 1) $agent) }}
{{- with $agent.runtimeClassName | default $root.Values.runtimeClassName }}
runtimeClassName: {{ quote . }}
{{- end }}
hostPID: true  # the driver names processes by the node's PIDs
{{- $wanted := list }}
{{- if not $agent.nodeSelector }}
{{- range $agent.gpuNodeLabels }}
{{- $wanted = append $wanted (printf "{key: %q, operator: In, values: [\"true\"]}" .) }}
{{- end }}
{{- range $agent.gpuNodeLabelKeys }}
{{- $wanted = append $wanted (printf "{key: %q, operator: Exists}" .) }}
{{- end }}
{{- end }}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        {{- range $wanted | default (list "") }}
        - matchExpressions:
            - {key: gpuslice.io/node, operator: NotIn, values: ["false"]}
            {{- with . }}
            - {{ . }}
            {{- end }}
        {{- end }}
{{- end }}

{{/* Takes (list $ component). */}}
{{- define "gpuslice.driverAnnotations" -}}
{{ merge dict ((index . 0).Values.agent.podAnnotations | default dict) ((index . 0).Values.podAnnotations | default dict) | toJson }}
{{- end }}

{{- define "gpuslice.driverEnv" -}}
- {name: NVIDIA_VISIBLE_DEVICES, value: all}
- {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}  # compute brings the MPS daemon
{{- if .Values.agent.driverDir }}
- {name: LD_LIBRARY_PATH, value: "/usr/local/nvidia/lib64:/usr/local/lib"}
{{- end }}
{{- end }}

{{- define "gpuslice.driverMounts" -}}
# A hardened node ignores the variable, and reads this mount as the request for every card.
- {name: every-card, mountPath: /var/run/nvidia-container-devices/all, readOnly: true}
{{- if .Values.agent.driverDir }}
- {name: driver, mountPath: /usr/local/nvidia, readOnly: true}
{{- end }}
{{- end }}

{{- define "gpuslice.driverVolumes" -}}
- {name: every-card, hostPath: {path: /dev/null}}
{{- with .Values.agent.driverDir }}
- {name: driver, hostPath: {path: {{ quote . }}, type: Directory}}
{{- end }}
{{- end }}

{{- define "gpuslice.openShift" -}}
{{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}true{{ end }}
{{- end }}

{{/* An RBAC rule, without which OpenShift refuses such a pod. */}}
{{- define "gpuslice.privilegedRule" -}}
{apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use]}
{{- end }}
