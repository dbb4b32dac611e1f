# Needs the Helm value claims.enabled. Each pod gets a claim of its own from the template.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: small-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpuslice.io
            capacity:
              requests: {memory: 4Gi, core: "30"}
---
apiVersion: v1
kind: Pod
metadata:
  name: claimer
spec:
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: small-gpu}
  containers:
    - name: main
      image: local/box:1
      resources:
        claims: [{name: gpu}]
