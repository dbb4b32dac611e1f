{{- define "gpuslice.agentMpsMounts" -}}
- {name: mps, mountPath: /run/gpuslice/mps}
{{- end }}

{{- define "gpuslice.agentMpsVolumes" -}}
- {name: mps, hostPath: {path: /run/gpuslice/mps, type: DirectoryOrCreate}}
{{- end }}

{{- /* On unless turned off: values stored by an earlier release lack the key, and its agent ran MPS. */}}
{{- $mps := .Values.mps | default dict }}
{{- if ne (toString $mps.enabled) "false" }}
{{- $rules := dict }}
{{- if include "gpuslice.openShift" . }}
{{- $rules = dict "Role" (list (include "gpuslice.privilegedRule" . | fromYaml)) }}
{{- end }}
{{- $resources := $mps.resources | default (dict "requests" (dict "cpu" "10m" "memory" "32Mi")) }}
{{ include "gpuslice.account" (list . "mps" $rules) }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "gpuslice.metadata" (list . "mps") | nindent 2 }}
spec:
  # Replacing this pod ends the CUDA work of its node's MPS clients, so an upgrade does not replace it.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: {{- include "gpuslice.selector" "mps" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gpuslice.podLabels" (list . "mps") | nindent 8 }}
      annotations: {{- include "gpuslice.driverAnnotations" (list . "mps") | nindent 8 }}
    spec:
      {{- include "gpuslice.gpuNodePod" (list . "mps") | nindent 6 }}
      automountServiceAccountToken: false
      initContainers:
        - name: shm
          image: {{ include "gpuslice.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [mps, --mount-shm={{ $mps.shmSize | default "8Gi" }}]
          resources: {{ toJson $resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            privileged: true  # Kubernetes lets no other container make a mount that the node sees
          volumeMounts:
            - {name: mps, mountPath: /run/gpuslice/mps, mountPropagation: Bidirectional}
      containers:
        # It has no probes: a restart after a failed probe would end CUDA work.
        - name: mps
          image: {{ include "gpuslice.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [mps]
          resources: {{ toJson $resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          env: {{- include "gpuslice.driverEnv" . | nindent 12 }}
          securityContext:
            runAsUser: 0  # only root's daemon serves other users
            seLinuxOptions: {type: spc_t, level: s0}  # SELinux categories would deny clients its files
            readOnlyRootFilesystem: true
            {{- if .Values.agent.driverDir }}
            privileged: true  # to open cards that no toolkit gives it
            {{- else }}
            allowPrivilegeEscalation: false
            # Before driver 555, a daemon starts its server as the client's user, and has to end it.
            capabilities: {drop: [ALL], add: [SETUID, KILL]}
            {{- end }}
          volumeMounts:
            {{- include "gpuslice.agentMpsMounts" . | nindent 12 }}
            - {name: shm, mountPath: /dev/shm}
            {{- include "gpuslice.driverMounts" . | nindent 12 }}
      volumes:
        {{- include "gpuslice.agentMpsVolumes" . | nindent 8 }}
        - {name: shm, hostPath: {path: /run/gpuslice/mps/shm, type: DirectoryOrCreate}}
        {{- include "gpuslice.driverVolumes" . | nindent 8 }}
{{- end }}
