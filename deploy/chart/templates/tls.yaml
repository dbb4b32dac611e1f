{{- $namespace := .Release.Namespace }}
{{- if include "gpuslice.certManager" . }}
# The server's certificate has a CA of its own, so that renewing it never changes what the API server trusts.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {name: gpuslice-root, namespace: {{ $namespace }}}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {name: gpuslice-ca, namespace: {{ $namespace }}}
spec:
  isCA: true
  commonName: gpuslice CA
  secretName: gpuslice-ca
  duration: 87600h
  # With the same key, a renewed CA certificate still validates the certificates that it has issued.
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {kind: Issuer, name: gpuslice-root}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {name: gpuslice-ca, namespace: {{ $namespace }}}
spec:
  ca: {secretName: gpuslice-ca}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {name: gpuslice-webhook, namespace: {{ $namespace }}}
spec:
  dnsNames: [gpuslice-webhook.{{ $namespace }}.svc]
  secretName: gpuslice-webhook-tls
  duration: 2160h
  usages: [server auth, digital signature]
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
  issuerRef: {kind: Issuer, name: gpuslice-ca}
{{- else }}
# The webhook fills it. It is created here so that the webhook needs no right to create Secrets.
apiVersion: v1
kind: Secret
metadata: {name: gpuslice-self-signed, namespace: {{ $namespace }}}
{{- end }}
