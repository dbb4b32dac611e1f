{{- $agent := .Values.agent }}
{{- /* On unless turned off, also for values that an earlier release stored. */}}
{{- $limits := ne (toString $agent.driverLimits) "false" }}
{{- $attach := include "gpuslice.attach" . }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "gpuslice.metadata" (list . "agent") | nindent 2 }}
spec:
  # No surge: when the older of two agents ends, the kubelet drops the newer one too.
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%, maxSurge: 0}
  selector:
    matchLabels: {{- include "gpuslice.selector" "agent" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gpuslice.selector" "agent" | nindent 8 }}
    spec:
      {{- include "gpuslice.pod" (list . "agent") | nindent 6 }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      hostPID: true  # the driver names processes by the node's PIDs
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              {{- range (ternary (list "") $agent.gpuNodeLabels (or (not $agent.gpuNodeLabels) (not (empty $agent.nodeSelector)))) }}
              - matchExpressions:
                  - {key: gpuslice.io/node, operator: NotIn, values: ["false"]}
                  {{- with . }}
                  - {key: {{ quote . }}, operator: In, values: ["true"]}
                  {{- end }}
              {{- end }}
      terminationGracePeriodSeconds: 60  # it serves the pods already bound to its node before it ends
      containers:
        - {{ include "gpuslice.container" (list . "agent") | indent 10 | trim }}
          args:
            - agent
            - --namespace={{ .Release.Namespace }}
            - --pod=$(POD_NAME)
            {{- if $attach }}
            - --attach
            {{- end }}
            {{- if $agent.nodeTotals }}
            - --node-totals
            {{- end }}
            {{- if $agent.simulatedCardsDir }}
            - --cards=/etc/gpuslice/cards.yaml
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}  # compute brings the MPS daemon
          ports:
            - {name: status, containerPort: 8082}
          securityContext:
            runAsUser: 0  # the owner of the kubelet's sockets
            seLinuxOptions: {type: spc_t}  # SELinux keeps an ordinary container from them
            readOnlyRootFilesystem: true
            {{- if $attach }}
            privileged: true  # it reaches into other containers, and changes their device rules
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]{{ if $limits }}, add: [SYS_ADMIN]{{ end }}}
            {{- end }}
          volumeMounts:
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: state, mountPath: /var/lib/gpuslice}
            {{- if or $limits $attach }}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            {{- end }}
            - {name: mps, mountPath: /run/gpuslice/mps}
            - {name: mps-shm, mountPath: /dev/shm}
            {{- if $agent.simulatedCardsDir }}
            - {name: cards, mountPath: /etc/gpuslice, readOnly: true}
            {{- end }}
      volumes:
        - {name: device-plugins, hostPath: {path: {{ $agent.devicePluginsDir | default (printf "%s/device-plugins" (clean $agent.kubeletDir)) | quote }}, type: Directory}}
        - {name: pod-resources, hostPath: {path: {{ printf "%s/pod-resources" (clean $agent.kubeletDir) | quote }}, type: Directory}}
        - {name: state, hostPath: {path: /var/lib/gpuslice, type: DirectoryOrCreate}}
        {{- if or $limits $attach }}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        {{- end }}
        - {name: mps, hostPath: {path: /run/gpuslice/mps, type: DirectoryOrCreate}}
        - {name: mps-shm, hostPath: {path: /run/gpuslice/mps/shm, type: DirectoryOrCreate}}
        {{- with $agent.simulatedCardsDir }}
        - {name: cards, hostPath: {path: {{ quote . }}, type: Directory}}
        {{- end }}
