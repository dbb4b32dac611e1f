{{- $agent := .Values.agent }}
{{- /* On unless turned off, also for values that an earlier release stored. */}}
{{- $limits := ne (toString $agent.driverLimits) "false" }}
{{- $attach := include "gpuslice.attach" . }}
{{- $claims := include "gpuslice.claims" . }}
{{- $cdiDirs := $agent.cdiDirs | default (list "/etc/cdi" "/var/run/cdi") }}
{{- $preload := .Values.preload | default dict }}
{{- $preloads := or $preload.image $preload.hostPath }}
{{- if and $preload.image $preload.hostPath }}{{ fail "preload.image and preload.hostPath both name the library; keep one" }}{{ end }}
{{- $capabilities := concat (ternary (list "SYS_ADMIN") (list) (or $limits (eq (toString $agent.mig) "true"))) (ternary (list "DAC_OVERRIDE" "FOWNER") (list) (not (not $preloads))) }}
{{- /* The probe proves something only if it runs as GPU pods do. */}}
{{- $probe := and (not $agent.driverDir) (has ($agent.runtimeClassName | default "") (list "" .Values.runtimeClassName)) }}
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
      labels: {{- include "gpuslice.podLabels" (list . "agent") | nindent 8 }}
      annotations: {{- include "gpuslice.driverAnnotations" (list . "agent") | nindent 8 }}
    spec:
      {{- include "gpuslice.gpuNodePod" (list . "agent") | nindent 6 }}
      terminationGracePeriodSeconds: 60  # it serves the pods already bound to its node before it ends
      {{- if or $probe $preload.image }}
      initContainers:
      {{- end }}
      {{- with $preload.image }}
        - name: copy-library
          image: {{ quote . }}
          # HAMi's image has the release after the name.
          command: [sh, -c, 'for file in "$0" "$0".*; do [ -f "$file" ] && exec cp "$file" /preload/libvgpu.so; done; echo "the image has no $0; set preload.pathInImage" | tee /dev/termination-log; exit 1', {{ $preload.pathInImage | default "/k8s-vgpu/lib/nvidia/libvgpu.so" | quote }}]
          env: [{name: NVIDIA_VISIBLE_DEVICES, value: void}]
          resources: {{ toJson $agent.resources }}
          securityContext:
            runAsUser: 65532
            {{- include "gpuslice.locked" $ | nindent 12 }}
          volumeMounts: [{name: preload, mountPath: /preload}]
      {{- end }}
      {{- if $probe }}
        # Finds out whether the variable alone gives a container the cards. Init containers then need no slot.
        - name: variable-probe
          image: {{ include "gpuslice.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [python3, -S, -c, "import os; os.path.exists('/dev/nvidiactl') and open('/probe/works', 'w')"]
          env: [{name: NVIDIA_VISIBLE_DEVICES, value: all}]
          resources: {{ toJson $agent.resources }}
          securityContext:
            runAsUser: 65532
            {{- include "gpuslice.locked" . | nindent 12 }}
          volumeMounts: [{name: probe, mountPath: /probe}]
      {{- end }}
      containers:
        - {{ include "gpuslice.container" (list . "agent") | indent 10 | trim }}
          args:
            - agent
            - --namespace={{ .Release.Namespace }}
            - --pod=$(POD_NAME)
            - --variable-probe=/run/gpuslice-probe/works
            {{- if ne ($agent.handover | default "auto") "auto" }}
            - --handover={{ $agent.handover }}
            {{- end }}
            {{- range $cdiDirs }}
            - {{ printf "--cdi-dir=%s" . | quote }}
            {{- end }}
            {{- with $agent.driverDir }}
            - {{ printf "--driver-dir=%s" . | quote }}
            {{- end }}
            {{- if $attach }}
            - --attach
            {{- end }}
            {{- if $claims }}
            - --claims
            {{- end }}
            {{- if $preloads }}
            - --preload-library=/run/gpuslice-preload/libvgpu.so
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
            {{- include "gpuslice.driverEnv" . | nindent 12 }}
            {{- if $agent.mig }}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
            {{- end }}
            {{- include "gpuslice.extraEnv" . | nindent 12 }}
          ports:
            - {name: status, containerPort: 8082}
          securityContext:
            runAsUser: 0  # the owner of the kubelet's sockets
            seLinuxOptions: {type: spc_t}  # SELinux denies them to an ordinary container
            readOnlyRootFilesystem: true
            {{- if or $attach $agent.driverDir }}
            privileged: true  # to change other containers' device rules, or to open cards that no toolkit gives it
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]{{ with $capabilities }}, add: [{{ join ", " . }}]{{ end }}}
            {{- end }}
          volumeMounts:
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            {{- if $claims }}
            - {name: plugins-registry, mountPath: /var/lib/kubelet/plugins_registry}
            {{- end }}
            - {name: state, mountPath: /var/lib/gpuslice}
            - {name: probe, mountPath: /run/gpuslice-probe, readOnly: true}
            {{- if $preloads }}
            - {name: preload, mountPath: /run/gpuslice-preload{{ if $preload.hostPath }}/libvgpu.so{{ end }}, readOnly: true}
            {{- end }}
            {{- if or $limits $attach }}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            {{- end }}
            {{- range $index, $path := $cdiDirs }}
            - {name: cdi-{{ $index }}, mountPath: {{ quote $path }}, readOnly: {{ ne $path (last $cdiDirs) }}}
            {{- end }}
            - {name: operator-status, mountPath: /run/nvidia/validations, readOnly: true}
            {{- include "gpuslice.driverMounts" . | nindent 12 }}
            {{- include "gpuslice.agentMpsMounts" . | nindent 12 }}
            {{- if $agent.simulatedCardsDir }}
            - {name: cards, mountPath: /etc/gpuslice, readOnly: true}
            {{- end }}
      volumes:
        - {name: device-plugins, hostPath: {path: {{ $agent.devicePluginsDir | default (printf "%s/device-plugins" (clean $agent.kubeletDir)) | quote }}, type: Directory}}
        - {name: pod-resources, hostPath: {path: {{ printf "%s/pod-resources" (clean $agent.kubeletDir) | quote }}, type: Directory}}
        {{- if $claims }}
        - {name: plugins-registry, hostPath: {path: {{ printf "%s/plugins_registry" (clean $agent.kubeletDir) | quote }}, type: Directory}}
        {{- end }}
        - {name: probe, emptyDir: {medium: Memory}}
        - {name: state, hostPath: {path: /var/lib/gpuslice, type: DirectoryOrCreate}}
        {{- if $preload.hostPath }}
        - {name: preload, hostPath: {path: {{ quote $preload.hostPath }}, type: File}}
        {{- else if $preload.image }}
        - {name: preload, emptyDir: {}}
        {{- end }}
        {{- if or $limits $attach }}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        {{- end }}
        {{- range $index, $path := $cdiDirs }}
        - {name: cdi-{{ $index }}, hostPath: {path: {{ quote $path }}, type: DirectoryOrCreate}}
        {{- end }}
        - {name: operator-status, hostPath: {path: /run/nvidia/validations, type: DirectoryOrCreate}}
        {{- include "gpuslice.driverVolumes" . | nindent 8 }}
        {{- include "gpuslice.agentMpsVolumes" . | nindent 8 }}
        {{- with $agent.simulatedCardsDir }}
        - {name: cards, hostPath: {path: {{ quote . }}, type: Directory}}
        {{- end }}
