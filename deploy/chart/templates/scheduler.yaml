{{- $config := tpl (.Files.Get "scheduler-config.yaml") . }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "gpuslice.metadata" (list . "scheduler") | nindent 2 }}
data:
  config.yaml: | {{- $config | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "gpuslice.metadata" (list . "scheduler") | nindent 2 }}
spec:
  replicas: {{ .Values.scheduler.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 100%}
  selector:
    matchLabels: {{- include "gpuslice.selector" "scheduler" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gpuslice.podLabels" (list . "scheduler") | nindent 8 }}
      annotations: {{ merge (dict "checksum/config" (sha256sum $config)) (.Values.podAnnotations | default dict) | toJson }}
    spec:
      {{- include "gpuslice.pod" (list . "scheduler" .Values.scheduler) | nindent 6 }}
      {{- include "gpuslice.replica" (list . "scheduler") | nindent 6 }}
      # As a sidecar the extender starts before the scheduler and outlasts it. It listens on loopback,
      # so no other pod can reach its bind route.
      initContainers:
        - {{ include "gpuslice.container" (list . "extender") | indent 10 | trim }}
          restartPolicy: Always
          args:
            - extender
            - --namespace={{ .Release.Namespace }}
            - --pod=$(POD_NAME)
            {{- if include "gpuslice.claims" . }}
            - --claims
            {{- end }}
            {{- with (.Values.autoscaling).nodeGroups }}
            - {{ printf "--node-groups=%s" (toJson .) | quote }}
            - {{ printf "--placeholder-image=%s" (include "gpuslice.image" $) | quote }}
            {{- end }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            {{- include "gpuslice.extraEnv" . | nindent 12 }}
          ports:
            - {name: status, containerPort: 8081}
          securityContext: {{- include "gpuslice.locked" . | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      containers:
        - name: scheduler
          image: {{ printf "%s:%s" .Values.scheduler.image.repository (.Values.scheduler.image.tag | default (printf "v%s" (include "gpuslice.kubernetes" .))) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - kube-scheduler
            - --config=/etc/gpuslice/config.yaml
            - --authentication-skip-lookup
            - --pod-max-in-unschedulable-pods-duration=20s
          resources: {{ toJson .Values.scheduler.resources }}
          {{- with .Values.extraEnv }}
          env: {{ toJson . }}
          {{- end }}
          # It fails until the caches are filled, which a scheduler of the wrong release never manages.
          readinessProbe:
            httpGet: {path: /readyz, port: 10259, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: 10259, scheme: HTTPS}
            initialDelaySeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          securityContext: {{- include "gpuslice.locked" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/gpuslice}
      volumes:
        - {name: config, configMap: {name: gpuslice-scheduler}}
        - {name: tmp, emptyDir: {medium: Memory}}
---
{{ include "gpuslice.budget" (list . "scheduler") }}
