{{- $certManager := include "gpuslice.certManager" . }}
{{- $onHost := .Values.webhook.hostNetwork }}
{{- $statusPort := .Values.webhook.statusPort | default 8080 | int }}
{{- if and $onHost (has 10250 (list (int .Values.webhook.port) $statusPort)) }}
{{- fail "webhook.hostNetwork is set, and the kubelet has port 10250 on every node. Set webhook.port to a free one, such as 10260." }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "gpuslice.metadata" (list . "webhook") | nindent 2 }}
spec:
  replicas: {{ .Values.webhook.replicas }}
  strategy:
    {{- if $onHost }}
    # A new pod could not start beside an old one that has its ports.
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
    {{- else }}
    rollingUpdate: {maxUnavailable: 0, maxSurge: 100%}
    {{- end }}
  selector:
    matchLabels: {{- include "gpuslice.selector" "webhook" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gpuslice.podLabels" (list . "webhook") | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- if $onHost }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- include "gpuslice.pod" (list . "webhook" .Values.webhook) | nindent 6 }}
      {{- include "gpuslice.replica" (list . "webhook") | nindent 6 }}
      containers:
        - {{ include "gpuslice.container" (list . "webhook") | indent 10 | trim }}
          args:
            - webhook
            - --listen=:{{ .Values.webhook.port }}
            - --health-listen=:{{ $statusPort }}
            - --namespace={{ .Release.Namespace }}
            {{- if include "gpuslice.claims" . }}
            - --claims
            {{- end }}
            {{- if (.Values.migration).enabled }}
            - --migration
            {{- end }}
            {{- if .Values.agent.nodeTotals }}
            - --block-scale-down
            {{- end }}
            {{- if not $certManager }}
            - --self-signed
            {{- end }}
            {{- with .Values.runtimeClassName }}
            - {{ printf "--runtime-class=%s" . | quote }}
            {{- end }}
            {{- if include "gpuslice.attach" . }}
            - {{ printf "--holder-image=%s" (.Values.attach.image | default (include "gpuslice.image" .)) | quote }}
            {{- if not .Values.attach.image }}
            - --holder-arg=hold
            {{- end }}
            {{- end }}
          {{- with .Values.extraEnv }}
          env: {{ toJson . }}
          {{- end }}
          ports:
            - {name: https, containerPort: {{ .Values.webhook.port }} }
            - {name: status, containerPort: {{ $statusPort }} }
          lifecycle:
            # Keeps serving until the API server has stopped sending requests here.
            preStop:
              sleep: {seconds: 5}
          securityContext: {{- include "gpuslice.locked" . | nindent 12 }}
          volumeMounts:
            - {name: tls, mountPath: /etc/gpuslice/tls}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tls
          {{- if $certManager }}
          secret: {secretName: gpuslice-webhook-tls}
          {{- else }}
          emptyDir: {medium: Memory}
          {{- end }}
        - {name: tmp, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata: {{- include "gpuslice.metadata" (list . "webhook") | nindent 2 }}
spec:
  selector: {{- include "gpuslice.selector" "webhook" | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
---
{{ include "gpuslice.budget" (list . "webhook") }}
