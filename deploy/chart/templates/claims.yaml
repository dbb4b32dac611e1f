{{- if include "gpuslice.claims" . }}
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpuslice.io
spec:
  selectors:
    - cel: {expression: "device.driver == 'gpuslice.io'"}
---
# Kubernetes' own allocator does not see native requests, so it would overcommit the cards. The field
# manager is the test, since gpuslice's kube-scheduler has the extender's account. It stops mistakes, and
# the agent refuses an allocation that gets past it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-allocations
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [UPDATE], resources: [resourceclaims/status]}
  matchConditions:
    - name: not-by-the-extender
      expression: request.options.?fieldManager.orValue('') != 'gpuslice'
    - name: has-a-card
      expression: object.?status.?allocation.?devices.?results.orValue([]).exists(result, result.driver == 'gpuslice.io')
  validations:
    - expression: >-
        oldObject.?status.?allocation.hasValue() &&
        object.status.?reservedFor.orValue([]).all(pod, pod in oldObject.status.?reservedFor.orValue([]))
      message: >-
        only gpuslice's scheduler allocates its cards, and its webhook did not send this pod there; create the
        claim or template first, with the DeviceClass gpuslice.io, and then create the pod again
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuslice-allocations
spec:
  policyName: gpuslice-allocations
  validationActions: [Deny]
---
# RBAC cannot limit an agent to the slice of its own node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-slices
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [resourceslices]}
  matchConditions:
    - name: by-an-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:gpuslice-agent'
  validations:
    - expression: >-
        object.spec.driver == 'gpuslice.io' &&
        object.spec.?nodeName.orValue('') in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
      message: a gpuslice agent may write only the ResourceSlice of its own node and driver
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuslice-slices
spec:
  policyName: gpuslice-slices
  validationActions: [Deny]
{{- end }}
