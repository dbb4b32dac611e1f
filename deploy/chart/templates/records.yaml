# Protects the annotations that only gpuslice may write. The API server enforces this itself, even while the webhook is down.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-records
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      # An update of the status can change annotations too.
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, pods/status]}
      # A Binding's annotations are copied to its pod.
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/binding, bindings]}
  variables:
    - name: after
      expression: "has(object.metadata.annotations) ? object.metadata.annotations : {}"
    - name: before
      expression: >-
        oldObject != null && has(oldObject.metadata.annotations) ? oldObject.metadata.annotations : {}
    - name: changed
      expression: >-
        variables.after.filter(key, !(key in variables.before) || variables.before[key] != variables.after[key]) +
        variables.before.filter(key, !(key in variables.after))
    - name: records
      expression: >-
        variables.changed.filter(key,
          key in ['gpuslice.io/intent', 'gpuslice.io/asked', 'gpuslice.io/placement', 'gpuslice.io/nomination'] ||
          key.matches('^((memory|core)[.])?devices[.]gpuslice[.]io/'))
  validations:
    - expression: >-
        size(variables.records) == 0 || (
          (request.operation == 'CREATE' || variables.records == ['gpuslice.io/nomination'] ||
            (variables.records == ['gpuslice.io/placement'] && 'gpuslice.io/placement' in variables.before &&
              'gpuslice.io/resize' in variables.before)) &&
          authorizer.group('gpuslice.io').resource('placements').check('write').allowed())
      messageExpression: >-
        'annotation ' + variables.records[0] + ' is written only by gpuslice; to change a request, create the pod again'
    - expression: >-
        !variables.changed.exists(key, key.matches(r'^(([^/]+[.])?cdi[.]k8s[.]io|devices[.]gke[.]io)(/|$)') &&
          key in variables.after &&
          variables.after[key].matches(r'nvidia[.]com/|gpuslice[.]io/|nvidia[0-9]|nvidia-cap|[\\!]'))
      message: a CDI annotation, or one for GKE's device injector, would add a card at the next restart; request gpuslice.io/memory instead
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuslice-records
spec:
  policyName: gpuslice-records
  validationActions: [Deny]
---
# RBAC cannot limit an agent to its own node. Its token names that node, and this compares the two.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-agent
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    - name: by-an-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:gpuslice-agent'
  variables:
    - {name: after, expression: "object.metadata.?annotations.orValue({})"}
    - {name: before, expression: "oldObject.metadata.?annotations.orValue({})"}
  validations:
    - expression: >-
        object.metadata.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
      message: a gpuslice agent may change only its own node
    - expression: >-
        object.spec == oldObject.spec && object.metadata.?labels == oldObject.metadata.?labels &&
        variables.after.all(key, key == 'gpuslice.io/inventory' || variables.before[?key] == variables.after[?key]) &&
        variables.before.all(key, key == 'gpuslice.io/inventory' || key in variables.after)
      message: a gpuslice agent may change only its node's inventory and status
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuslice-agent
spec:
  policyName: gpuslice-agent
  validationActions: [Deny]
---
# Likewise for the Lease in which an agent reports usage. The scheduler's is in the same namespace.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-usage
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}
    resourceRules:
      - {apiGroups: [coordination.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [leases]}
  matchConditions:
    - name: by-an-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:gpuslice-agent'
  validations:
    - expression: >-
        object.metadata.name != 'gpuslice-scheduler' &&
        object.metadata.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
      message: a gpuslice agent may write only the Lease of its own node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuslice-usage
spec:
  policyName: gpuslice-usage
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-scheduler
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: by-the-scheduler
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:gpuslice-scheduler'
  variables:
    - {name: after, expression: "object.metadata.?annotations.orValue({})"}
    - {name: before, expression: "oldObject.metadata.?annotations.orValue({})"}
  validations:
    - expression: >-
        object.spec == oldObject.spec && object.metadata.?labels == oldObject.metadata.?labels &&
        variables.after.all(key, key == 'gpuslice.io/inventory' || variables.before[?key] == variables.after[?key]) &&
        variables.before.all(key, key in variables.after)
      message: gpuslice's scheduler may change only a node's inventory
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuslice-scheduler
spec:
  policyName: gpuslice-scheduler
  validationActions: [Deny]
