# Both rules run the whole mutation, because a rule that skipped a pod is not called again when a
# later webhook injects a container.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: gpuslice
  annotations: {{- include "gpuslice.hookAnnotations" . | nindent 4 }}
webhooks:
  # A GPU pod that got past the webhook could never be placed, so it is refused while the webhook is down.
  {{- /* During a migration, another tool's pod depends on the webhook only in a namespace that has moved. */}}
  {{- $migration := (.Values.migration).enabled | default false }}
  {{- range $rule := ternary (list "gpu-pods" "moved-pods") (list "gpu-pods") $migration }}
  {{- $dialects := or (not $migration) (eq $rule "moved-pods") }}
  - name: {{ $rule }}.gpuslice.io
    failurePolicy: Fail
    timeoutSeconds: 10
    reinvocationPolicy: IfNeeded
    {{- include "gpuslice.hook" (list $ "/mutate") | nindent 4 }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
    {{- if eq $rule "moved-pods" }}
    namespaceSelector:
      matchLabels: {gpuslice.io/moved: "true"}
    {{- end }}
    matchConditions:
      # An error here would refuse a pod without a GPU, so each field is checked before it is read.
      - name: asks-for-a-gpu
        expression: >-
          has(object.metadata.labels) && 'gpuslice.io/gpu-pod' in object.metadata.labels ||
          ['initContainers', 'containers'].exists(group,
            group in object.spec && object.spec[group] != null && object.spec[group].exists(container,
              has(container.resources) && has(container.resources.limits) &&
              container.resources.limits.exists(name,
                container.resources.limits[name] != '0' && name != 'gpuslice.io/driver' &&
                (name.startsWith('gpuslice.io/') || name == 'init.gpuslice.io/slot'{{ if $dialects }} ||{{ if $.Values.settings.takeOverNvidiaGpu }} name.startsWith('nvidia.com/mig-') ||{{ end }} name in [
                  {{- range $.Values.settings.aliases }} {{ squote .resource }},{{ end }}
                  {{- range $.Values.settings.resourceNames }} {{ squote . }},{{ end }}
                  {{- if $.Values.settings.takeOverNvidiaGpu }} 'nvidia.com/gpu',{{ end }}
                  'aliyun.com/gpu-mem', 'elastic-gpu/gpu-percent', 'elasticgpu.com/gpu-core',
                  'elasticgpu.com/gpu-memory', 'elasticgpu.com/gpu-percent',
                  'elasticgpu.io/gpu-core', 'elasticgpu.io/gpu-memory', 'koordinator.sh/gpu',
                  'koordinator.sh/gpu-core', 'koordinator.sh/gpu-memory',
                  'koordinator.sh/gpu-memory-ratio', 'koordinator.sh/gpu.shared',
                  'nano-gpu.io/gpu-core', 'nano-gpu.io/gpu-memory', 'nano-gpu/gpu-percent',
                  'nvidia.com/gpucores', 'nvidia.com/gpumem', 'nvidia.com/gpumem-percentage',
                  'nvidia.com/priority', 'tencent.com/vcuda-core', 'tencent.com/vcuda-memory',
                  'volcano.sh/gpu-memory', 'volcano.sh/gpu-number', 'volcano.sh/vgpu-cores',
                  'volcano.sh/vgpu-memory', 'volcano.sh/vgpu-memory-percentage',
                  'volcano.sh/vgpu-number']{{ end }})))) ||
          has(object.metadata.annotations) && ['gpuslice.io/request'{{ if $dialects }}, 'gpu-fraction', 'gpu-fraction-num-devices', 'gpu-memory'{{ end }}].exists(key,
            key in object.metadata.annotations && object.metadata.annotations[key] != '0')
  {{- end }}

  # Other pods only have the cards hidden from them, which is not worth blocking them for.
  - name: other-pods.gpuslice.io
    failurePolicy: Ignore
    timeoutSeconds: 2
    reinvocationPolicy: IfNeeded
    {{- include "gpuslice.hook" (list . "/mutate") | nindent 4 }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
    # gpuslice's own pods must not wait for the webhook, and the agent must see every card.
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: {{ prepend .Values.webhook.skipNamespaces .Release.Namespace | toJson }}}
    # Skips GPU pods that the first rule admitted, at less cost than a condition. That rule takes any pod with this label.
    objectSelector:
      matchExpressions:
        - {key: gpuslice.io/gpu-pod, operator: DoesNotExist}
  - name: debuggers.gpuslice.io
    failurePolicy: Ignore
    timeoutSeconds: 2
    reinvocationPolicy: IfNeeded
    {{- include "gpuslice.hook" (list . "/mutate") | nindent 4 }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers]}

  {{- if include "gpuslice.claims" . }}
  # A new claim fails closed, or the API server could drop its amounts unseen. An edit must pass, so that it can be deleted.
  {{- range $operation, $failure := dict "CREATE" "Fail" "UPDATE" "Ignore" }}
  - name: {{ lower $operation }}-claims.gpuslice.io
    failurePolicy: {{ $failure }}
    timeoutSeconds: {{ ternary 10 2 (eq $failure "Fail") }}
    {{- include "gpuslice.hook" (list $ "/mutate") | nindent 4 }}
    rules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [{{ $operation }}], resources: [resourceclaims, resourceclaimtemplates]}
    matchConditions:
      - name: asks-gpuslice
        expression: >-
          (request.resource.resource == 'resourceclaims' ? object.?spec : object.?spec.?spec).?devices.?requests.orValue([]).exists(asked,
            asked.?exactly.?deviceClassName.orValue('') == 'gpuslice.io' ||
            asked.?firstAvailable.orValue([]).exists(choice, choice.?deviceClassName.orValue('') == 'gpuslice.io'))
  {{- end }}
  {{- end }}
  # It changes nothing. It is a mutating rule so that it runs before the API server's own validation,
  # whose error for a fractional amount does not say how to fix it.
  - name: workloads.gpuslice.io
    failurePolicy: Ignore
    timeoutSeconds: 2
    {{- include "gpuslice.hook" (list . "/mutate") | nindent 4 }}
    rules:
      - apiGroups: [apps]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [deployments, statefulsets, daemonsets]
      - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [jobs, cronjobs]}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [{{ quote .Release.Namespace }}]}
---
# It fails open, so that policies can be fixed while the webhook is down. A bad edit that is stored
# then takes no effect and raises an Event.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: gpuslice
  annotations: {{- include "gpuslice.hookAnnotations" . | nindent 4 }}
webhooks:
  - name: policies.gpuslice.io
    failurePolicy: Ignore
    timeoutSeconds: 5
    {{- include "gpuslice.hook" (list . "/validate-policy") | nindent 4 }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [configmaps]}
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}
    objectSelector:
      matchExpressions:
        - {key: gpuslice.io/policy, operator: Exists}
