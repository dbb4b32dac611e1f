# An attach pod (labelled gpuslice.io/holder) changes another pod's container, so creating one needs the right
# to exec into that pod. This is installed even while attaching is off, as some agents may still have it on.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-holders
spec:
  failurePolicy: Fail
  matchConstraints:
    objectSelector:
      matchExpressions:
        - {key: gpuslice.io/holder, operator: Exists}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, pods/status]}
  variables:
    - {name: after, expression: "object.metadata.?annotations.orValue({})"}
    - {name: before, expression: "oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})"}
    - {name: target, expression: "variables.after[?'gpuslice.io/attach-to'].orValue('')"}
    - name: inUse
      expression: "'gpuslice.io/in-use' in object.metadata.?finalizers.orValue([])"
    - name: wasInUse
      expression: "oldObject != null && 'gpuslice.io/in-use' in oldObject.metadata.?finalizers.orValue([])"
  validations:
    - expression: >-
        oldObject == null || (
          object.metadata.?labels[?'gpuslice.io/holder'] == oldObject.metadata.?labels[?'gpuslice.io/holder'] &&
          variables.after[?'gpuslice.io/attach-to'] == variables.before[?'gpuslice.io/attach-to'])
      message: the target of an attach pod cannot be changed; detach the card, and attach it again
    - expression: >-
        (oldObject != null && variables.after[?'gpuslice.io/detach'] == variables.before[?'gpuslice.io/detach']) ||
        authorizer.group('').resource('pods').subresource('exec').namespace(request.namespace)
          .name(variables.target).check('create').allowed()
      messageExpression: >-
        'only someone who may exec into pod ' + variables.target + ' can attach a card to it or detach one'
      reason: Forbidden
    - expression: >-
        (variables.inUse == variables.wasInUse &&
          variables.after[?'gpuslice.io/attached'] == variables.before[?'gpuslice.io/attached']) ||
        authorizer.group('gpuslice.io').resource('holders').check('release').allowed()
      message: >-
        only the agent may change an attach pod's finalizer and record, and it removes the finalizer once the card is closed;
        use kubectl gpuslice detach --force or, if that agent is gone for good, ask a cluster administrator
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuslice-holders
spec:
  policyName: gpuslice-holders
  validationActions: [Deny]
---
# RBAC cannot limit the agent's right to patch and delete pods to the attach pods of its own node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-agent-pods
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE, DELETE], resources: [pods]}
  matchConditions:
    - name: by-an-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:gpuslice-agent'
  validations:
    - expression: >-
        oldObject.metadata.?labels[?'gpuslice.io/holder'].hasValue() &&
        oldObject.spec.?nodeName.orValue('') in
          request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) &&
        (object == null || (object.spec == oldObject.spec && object.metadata.labels == oldObject.metadata.labels))
      message: a gpuslice agent may only annotate, release and delete the attach pods of its own node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuslice-agent-pods
spec:
  policyName: gpuslice-agent-pods
  validationActions: [Deny]
