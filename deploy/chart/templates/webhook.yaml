{{- $certManager := include "gpuslice.certManager" . }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "gpuslice.metadata" (list . "webhook") | nindent 2 }}
spec:
  replicas: {{ .Values.webhook.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 100%}
  selector:
    matchLabels: {{- include "gpuslice.selector" "webhook" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gpuslice.selector" "webhook" | nindent 8 }}
    spec:
      {{- include "gpuslice.pod" (list . "webhook" .Values.webhook) | nindent 6 }}
      {{- include "gpuslice.replica" (list . "webhook") | nindent 6 }}
      containers:
        - {{ include "gpuslice.container" (list . "webhook") | indent 10 | trim }}
          args:
            - webhook
            - --listen=:{{ .Values.webhook.port }}
            - --namespace={{ .Release.Namespace }}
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
          ports:
            - {name: https, containerPort: {{ .Values.webhook.port }} }
            - {name: status, containerPort: 8080}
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
