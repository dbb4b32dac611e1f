# Both rules run the whole mutation, because a rule that skipped a pod is not called again when a
# later webhook injects a container. Whoever installs this adds each clientConfig's caBundle.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: gpuslice
webhooks:
  # A GPU pod that got past the webhook could never be placed, so it is refused while the webhook is down.
  - name: gpu-pods.gpuslice.io
    failurePolicy: Fail
    timeoutSeconds: 10
    reinvocationPolicy: IfNeeded
    sideEffects: None
    admissionReviewVersions: [v1]
    clientConfig:
      service: {name: gpuslice-webhook, namespace: gpuslice-system, path: /mutate, port: 443}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
    matchConditions:
      # An error here would refuse a plain pod, so each field is checked before it is read.
      - name: asks-for-a-gpu
        expression: >-
          ['initContainers', 'containers'].exists(group,
            group in object.spec && object.spec[group] != null && object.spec[group].exists(container,
              has(container.resources) && has(container.resources.limits) &&
              container.resources.limits.exists(name,
                name.startsWith('gpuslice.io/') && container.resources.limits[name] != '0')))

  # Other pods only have the cards hidden from them, which is not worth blocking them for.
  - name: other-pods.gpuslice.io
    failurePolicy: Ignore
    timeoutSeconds: 2
    reinvocationPolicy: IfNeeded
    sideEffects: None
    admissionReviewVersions: [v1]
    clientConfig:
      service: {name: gpuslice-webhook, namespace: gpuslice-system, path: /mutate, port: 443}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
    # gpuslice's own pods must not wait for the webhook, and the agent must see every card.
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [gpuslice-system]}
    matchConditions:
      # Spares a GPU pod a second call. One whose GPU container was injected has no intent yet, and matches.
      - name: not-admitted-by-the-first-rule
        expression: >-
          !(has(object.metadata.annotations) && 'gpuslice.io/intent' in object.metadata.annotations &&
            ['initContainers', 'containers'].exists(group,
              group in object.spec && object.spec[group] != null && object.spec[group].exists(container,
                has(container.resources) && has(container.resources.limits) &&
                container.resources.limits.exists(name,
                  name.startsWith('gpuslice.io/') && container.resources.limits[name] != '0'))))
