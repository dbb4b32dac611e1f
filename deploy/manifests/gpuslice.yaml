# Rendered from deploy/chart by `make manifests`. Before you apply it, set gpuslice's image,
# and the tag of kube-scheduler to your cluster's version.
apiVersion: v1
kind: Namespace
metadata:
  name: gpuslice-system
  # The agent mounts the kubelet's directories.
  labels: {pod-security.kubernetes.io/enforce: privileged}
---
# Source: gpuslice/templates/policies.yaml
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: gpuslice}
value: 1000000000
description: The components of gpuslice, without which no GPU pod starts.
---
# Source: gpuslice/templates/probe.yaml
# Only a PriorityClass can stop a pod from preempting others.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: gpuslice-probe}
value: -1
preemptionPolicy: Never
description: The pods of `gpuslice doctor --probe`, which never preempt another pod.
---
# Source: gpuslice/templates/scheduler.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gpuslice-scheduler
  namespace: gpuslice-system
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: scheduler
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuslice
      app.kubernetes.io/component: scheduler
---
# Source: gpuslice/templates/webhook.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gpuslice-webhook
  namespace: gpuslice-system
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: webhook
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuslice
      app.kubernetes.io/component: webhook
---
# Source: gpuslice/templates/mps.yaml
apiVersion: v1
kind: ServiceAccount
metadata: {name: gpuslice-mps, namespace: gpuslice-system}
---
# Source: gpuslice/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata: {name: gpuslice-agent, namespace: gpuslice-system}
---
# Source: gpuslice/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata: {name: gpuslice-scheduler, namespace: gpuslice-system}
---
# Source: gpuslice/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata: {name: gpuslice-webhook, namespace: gpuslice-system}
---
# Source: gpuslice/templates/tls.yaml
# The webhook fills it. It is created here so that the webhook needs no right to create Secrets.
apiVersion: v1
kind: Secret
metadata: {name: gpuslice-self-signed, namespace: gpuslice-system}
---
# Source: gpuslice/templates/policies.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpuslice-default-policy
  namespace: gpuslice-system
  labels: {gpuslice.io/policy: "true"}
data:
  policies.yaml: |
    # Written by Helm from the values `policies` and `settings`.
    ---
    apiVersion: gpuslice.io/v1
    kind: PlacementPolicy
    name: default
    priority: -1000
---
# Source: gpuslice/templates/scheduler.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpuslice-scheduler
  namespace: gpuslice-system
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: scheduler
data:
  config.yaml: |
    apiVersion: kubescheduler.config.k8s.io/v1
    kind: KubeSchedulerConfiguration
    leaderElection:
      leaderElect: true
      resourceName: gpuslice-scheduler
      resourceNamespace: gpuslice-system
      leaseDuration: 12s
      renewDeadline: 9s
      retryPeriod: 1s
    clientConnection: {qps: 500, burst: 1000}
    # Sampling happens before the extender is asked, and could hide the only node that fits.
    percentageOfNodesToScore: 100
    podInitialBackoffSeconds: 1
    # Any event has it try again each pod that an extender refused. While those back off, new pods go first.
    podMaxBackoffSeconds: 16
    profiles:
      - schedulerName: gpuslice
        plugins:
          score:
            # These spread pods over nodes, against the extender's packing.
            disabled: [{name: NodeResourcesFit}, {name: NodeResourcesBalancedAllocation}]
        pluginConfig:
          # Only the extender checks gpuslice's resources, including the slot. The scheduler would not retry a pod
          # when the slot came back, because its check of a changed node does not skip ignored resources.
          - name: NodeResourcesFit
            args: {ignoredResourceGroups: [gpuslice.io, init.gpuslice.io]}
    extenders:
      # Without managedResources it is asked about every pod of this scheduler, also those without a GPU.
      - urlPrefix: http://127.0.0.1:8900
        filterVerb: filter?detail=true  # adds amounts and pod names for the node that came nearest to fitting
        prioritizeVerb: prioritize
        bindVerb: bind
        preemptVerb: preempt
        weight: 1
        httpTimeout: 35s  # longer than the extender waits for a Binding
        nodeCacheCapable: true
        # Otherwise a failed bind falls through to kube-scheduler's default binder, and the pod has no placement.
        ignorable: false
---
# Source: gpuslice/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpuslice-agent}
rules:
  - apiGroups:
    - ""
    resources:
    - pods
    verbs:
    - get
    - list
    - watch
  - apiGroups:
    - ""
    resources:
    - nodes
    verbs:
    - list
    - watch
    - patch
  - apiGroups:
    - ""
    resources:
    - nodes/status
    verbs:
    - patch
  - apiGroups:
    - ""
    resources:
    - events
    verbs:
    - create
  - apiGroups:
    - ""
    resources:
    - namespaces
    verbs:
    - get
  - apiGroups:
    - apps
    resourceNames:
    - nvidia-device-plugin-daemonset
    resources:
    - daemonsets
    verbs:
    - list
    - watch
  - apiGroups:
    - ""
    resources:
    - pods/eviction
    verbs:
    - create
---
# Source: gpuslice/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpuslice-scheduler}
rules:
  - apiGroups:
    - ""
    resources:
    - pods
    verbs:
    - patch
  - apiGroups:
    - ""
    resources:
    - resourcequotas
    verbs:
    - list
    - watch
  - apiGroups:
    - ""
    resources:
    - pods/eviction
    verbs:
    - create
  - apiGroups:
    - scheduling.x-k8s.io
    - scheduling.volcano.sh
    resources:
    - podgroups
    verbs:
    - get
  - apiGroups:
    - leaderworkerset.x-k8s.io
    resources:
    - leaderworkersets
    verbs:
    - get
  - apiGroups:
    - ""
    resources:
    - nodes
    verbs:
    - patch
  - apiGroups:
    - gpuslice.io
    resources:
    - placements
    verbs:
    - write
  - apiGroups:
    - gpuslice.io
    resources:
    - holders
    verbs:
    - release
---
# Source: gpuslice/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpuslice-webhook}
rules:
  - apiGroups:
    - ""
    resources:
    - nodes
    - resourcequotas
    verbs:
    - list
    - watch
  - apiGroups:
    - ""
    resources:
    - pods
    verbs:
    - list
  - apiGroups:
    - ""
    resources:
    - namespaces
    verbs:
    - get
    - list
    - watch
  - apiGroups:
    - admissionregistration.k8s.io
    resourceNames:
    - gpuslice
    resources:
    - mutatingwebhookconfigurations
    - validatingwebhookconfigurations
    verbs:
    - get
    - patch
---
# Source: gpuslice/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpuslice-agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuslice-agent}
subjects: [{kind: ServiceAccount, name: gpuslice-agent, namespace: gpuslice-system}]
---
# Source: gpuslice/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpuslice-scheduler}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuslice-scheduler}
subjects: [{kind: ServiceAccount, name: gpuslice-scheduler, namespace: gpuslice-system}]
---
# Source: gpuslice/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpuslice-webhook}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuslice-webhook}
subjects: [{kind: ServiceAccount, name: gpuslice-webhook, namespace: gpuslice-system}]
---
# Source: gpuslice/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpuslice-as-kube-scheduler}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:kube-scheduler"}
subjects: [{kind: ServiceAccount, name: gpuslice-scheduler, namespace: gpuslice-system}]
---
# Source: gpuslice/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpuslice-as-volume-scheduler}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:volume-scheduler"}
subjects: [{kind: ServiceAccount, name: gpuslice-scheduler, namespace: gpuslice-system}]
---
# Source: gpuslice/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gpuslice-agent, namespace: gpuslice-system}
rules:
  - apiGroups:
    - ""
    resources:
    - configmaps
    verbs:
    - get
    - list
    - watch
  - apiGroups:
    - coordination.k8s.io
    resources:
    - leases
    verbs:
    - create
    - patch
---
# Source: gpuslice/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gpuslice-scheduler, namespace: gpuslice-system}
rules:
  - apiGroups:
    - ""
    resources:
    - configmaps
    verbs:
    - get
    - list
    - watch
    - create
  - apiGroups:
    - ""
    resourceNames:
    - gpuslice-last-good-policies
    - gpuslice-defrag
    resources:
    - configmaps
    verbs:
    - patch
  - apiGroups:
    - coordination.k8s.io
    resources:
    - leases
    verbs:
    - create
    - get
    - list
  - apiGroups:
    - coordination.k8s.io
    resourceNames:
    - gpuslice-scheduler
    resources:
    - leases
    verbs:
    - get
    - update
---
# Source: gpuslice/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gpuslice-webhook, namespace: gpuslice-system}
rules:
  - apiGroups:
    - ""
    resources:
    - configmaps
    verbs:
    - get
    - list
    - watch
  - apiGroups:
    - ""
    resourceNames:
    - gpuslice-self-signed
    resources:
    - secrets
    verbs:
    - get
    - patch
---
# Source: gpuslice/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gpuslice-agent, namespace: gpuslice-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuslice-agent}
subjects: [{kind: ServiceAccount, name: gpuslice-agent, namespace: gpuslice-system}]
---
# Source: gpuslice/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gpuslice-scheduler, namespace: gpuslice-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuslice-scheduler}
subjects: [{kind: ServiceAccount, name: gpuslice-scheduler, namespace: gpuslice-system}]
---
# Source: gpuslice/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gpuslice-webhook, namespace: gpuslice-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuslice-webhook}
subjects: [{kind: ServiceAccount, name: gpuslice-webhook, namespace: gpuslice-system}]
---
# Source: gpuslice/templates/webhook.yaml
apiVersion: v1
kind: Service
metadata:
  name: gpuslice-webhook
  namespace: gpuslice-system
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: webhook
spec:
  selector:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: webhook
  ports:
    - {name: https, port: 443, targetPort: https}
---
# Source: gpuslice/templates/agent.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpuslice-agent
  namespace: gpuslice-system
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: agent
spec:
  # No surge: when the older of two agents ends, the kubelet drops the newer one too.
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%, maxSurge: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuslice
      app.kubernetes.io/component: agent
  template:
    metadata:
      labels:
        app.kubernetes.io/component: agent
        app.kubernetes.io/name: gpuslice
      annotations:
        {}
    spec:
      serviceAccountName: gpuslice-agent
      priorityClassName: "gpuslice"
      imagePullSecrets: []
      nodeSelector: {}
      tolerations: [{"operator":"Exists"}]
      enableServiceLinks: false
      hostPID: true  # the driver names processes by the node's PIDs
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: gpuslice.io/node, operator: NotIn, values: ["false"]}
                  - {key: "gpuslice.io/node", operator: In, values: ["true"]}
              - matchExpressions:
                  - {key: gpuslice.io/node, operator: NotIn, values: ["false"]}
                  - {key: "nvidia.com/gpu.present", operator: In, values: ["true"]}
              - matchExpressions:
                  - {key: gpuslice.io/node, operator: NotIn, values: ["false"]}
                  - {key: "feature.node.kubernetes.io/pci-10de.present", operator: In, values: ["true"]}
      terminationGracePeriodSeconds: 60  # it serves the pods already bound to its node before it ends
      initContainers:
        # Finds out whether the variable alone gives a container the cards. Init containers then need no slot.
        - name: variable-probe
          image: "gpuslice:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [python3, -S, -c, "import os; os.path.exists('/dev/nvidiactl') and open('/probe/works', 'w')"]
          env: [{name: NVIDIA_VISIBLE_DEVICES, value: all}]
          resources: {"requests":{"cpu":"20m","memory":"128Mi"}}
          securityContext:
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: probe, mountPath: /probe}]
      containers:
        - name: agent
          image: "gpuslice:0.1.0"
          imagePullPolicy: IfNotPresent
          resources: {"requests":{"cpu":"20m","memory":"128Mi"}}
          terminationMessagePolicy: FallbackToLogsOnError
          startupProbe:
            httpGet: {path: /healthz, port: status}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: status}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: status}
            timeoutSeconds: 10
            failureThreshold: 6
          args:
            - agent
            - --namespace=gpuslice-system
            - --pod=$(POD_NAME)
            - --variable-probe=/run/gpuslice-probe/works
            - "--cdi-dir=/etc/cdi"
            - "--cdi-dir=/var/run/cdi"
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}  # compute brings the MPS daemon
          ports:
            - {name: status, containerPort: 8082}
          securityContext:
            runAsUser: 0  # the owner of the kubelet's sockets
            seLinuxOptions: {type: spc_t}  # SELinux denies them to an ordinary container
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [SYS_ADMIN]}
          volumeMounts:
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: state, mountPath: /var/lib/gpuslice}
            - {name: probe, mountPath: /run/gpuslice-probe, readOnly: true}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            - {name: cdi-0, mountPath: "/etc/cdi", readOnly: true}
            - {name: cdi-1, mountPath: "/var/run/cdi", readOnly: false}
            - {name: operator-status, mountPath: /run/nvidia/validations, readOnly: true}
            # A hardened node ignores the variable, and reads this mount as the request for every card.
            - {name: every-card, mountPath: /var/run/nvidia-container-devices/all, readOnly: true}
            - {name: mps, mountPath: /run/gpuslice/mps}
      volumes:
        - {name: device-plugins, hostPath: {path: "/var/lib/kubelet/device-plugins", type: Directory}}
        - {name: pod-resources, hostPath: {path: "/var/lib/kubelet/pod-resources", type: Directory}}
        - {name: probe, emptyDir: {medium: Memory}}
        - {name: state, hostPath: {path: /var/lib/gpuslice, type: DirectoryOrCreate}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: cdi-0, hostPath: {path: "/etc/cdi", type: DirectoryOrCreate}}
        - {name: cdi-1, hostPath: {path: "/var/run/cdi", type: DirectoryOrCreate}}
        - {name: operator-status, hostPath: {path: /run/nvidia/validations, type: DirectoryOrCreate}}
        - {name: every-card, hostPath: {path: /dev/null}}
        - {name: mps, hostPath: {path: /run/gpuslice/mps, type: DirectoryOrCreate}}
---
# Source: gpuslice/templates/mps.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpuslice-mps
  namespace: gpuslice-system
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: mps
spec:
  # Replacing this pod ends the CUDA work of its node's MPS clients, so an upgrade does not replace it.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuslice
      app.kubernetes.io/component: mps
  template:
    metadata:
      labels:
        app.kubernetes.io/component: mps
        app.kubernetes.io/name: gpuslice
      annotations:
        {}
    spec:
      serviceAccountName: gpuslice-mps
      priorityClassName: "gpuslice"
      imagePullSecrets: []
      nodeSelector: {}
      tolerations: [{"operator":"Exists"}]
      enableServiceLinks: false
      hostPID: true  # the driver names processes by the node's PIDs
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: gpuslice.io/node, operator: NotIn, values: ["false"]}
                  - {key: "gpuslice.io/node", operator: In, values: ["true"]}
              - matchExpressions:
                  - {key: gpuslice.io/node, operator: NotIn, values: ["false"]}
                  - {key: "nvidia.com/gpu.present", operator: In, values: ["true"]}
              - matchExpressions:
                  - {key: gpuslice.io/node, operator: NotIn, values: ["false"]}
                  - {key: "feature.node.kubernetes.io/pci-10de.present", operator: In, values: ["true"]}
      automountServiceAccountToken: false
      initContainers:
        - name: shm
          image: "gpuslice:0.1.0"
          imagePullPolicy: IfNotPresent
          args: [mps, --mount-shm=8Gi]
          resources: {"requests":{"cpu":"10m","memory":"32Mi"}}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            privileged: true  # Kubernetes lets no other container make a mount that the node sees
          volumeMounts:
            - {name: mps, mountPath: /run/gpuslice/mps, mountPropagation: Bidirectional}
      containers:
        # It has no probes: a restart after a failed probe would end CUDA work.
        - name: mps
          image: "gpuslice:0.1.0"
          imagePullPolicy: IfNotPresent
          args: [mps]
          resources: {"requests":{"cpu":"10m","memory":"32Mi"}}
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}  # compute brings the MPS daemon
          securityContext:
            runAsUser: 0  # only root's daemon serves other users
            seLinuxOptions: {type: spc_t, level: s0}  # SELinux categories would deny clients its files
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            # Before driver 555, a daemon starts its server as the client's user, and has to end it.
            capabilities: {drop: [ALL], add: [SETUID, KILL]}
          volumeMounts:
            - {name: mps, mountPath: /run/gpuslice/mps}
            - {name: shm, mountPath: /dev/shm}
            # A hardened node ignores the variable, and reads this mount as the request for every card.
            - {name: every-card, mountPath: /var/run/nvidia-container-devices/all, readOnly: true}
      volumes:
        - {name: mps, hostPath: {path: /run/gpuslice/mps, type: DirectoryOrCreate}}
        - {name: shm, hostPath: {path: /run/gpuslice/mps/shm, type: DirectoryOrCreate}}
        - {name: every-card, hostPath: {path: /dev/null}}
---
# Source: gpuslice/templates/scheduler.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpuslice-scheduler
  namespace: gpuslice-system
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: scheduler
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 100%}
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuslice
      app.kubernetes.io/component: scheduler
  template:
    metadata:
      labels:
        app.kubernetes.io/component: scheduler
        app.kubernetes.io/name: gpuslice
      annotations: {"checksum/config":"d59a3f365888a51ccec5191705bfee8cf69777110870f8338283e8d95c9fd523"}
    spec:
      serviceAccountName: gpuslice-scheduler
      priorityClassName: "gpuslice"
      imagePullSecrets: []
      nodeSelector: {}
      tolerations: []
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: gpuslice
              app.kubernetes.io/component: scheduler
      # As a sidecar the extender starts before the scheduler and outlasts it. It listens on loopback,
      # so no other pod can reach its bind route.
      initContainers:
        - name: extender
          image: "gpuslice:0.1.0"
          imagePullPolicy: IfNotPresent
          resources: {"limits":{"memory":"1Gi"},"requests":{"cpu":"50m","memory":"256Mi"}}
          terminationMessagePolicy: FallbackToLogsOnError
          startupProbe:
            httpGet: {path: /healthz, port: status}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: status}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: status}
            timeoutSeconds: 10
            failureThreshold: 6
          restartPolicy: Always
          args:
            - extender
            - --namespace=gpuslice-system
            - --pod=$(POD_NAME)
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          ports:
            - {name: status, containerPort: 8081}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      containers:
        - name: scheduler
          image: "registry.k8s.io/kube-scheduler:v1.33.0"
          imagePullPolicy: IfNotPresent
          command:
            - kube-scheduler
            - --config=/etc/gpuslice/config.yaml
            - --authentication-skip-lookup
            - --pod-max-in-unschedulable-pods-duration=20s
          resources: {"requests":{"cpu":"50m","memory":"128Mi"}}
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
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/gpuslice}
      volumes:
        - {name: config, configMap: {name: gpuslice-scheduler}}
        - {name: tmp, emptyDir: {medium: Memory}}
---
# Source: gpuslice/templates/webhook.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpuslice-webhook
  namespace: gpuslice-system
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: webhook
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 100%}
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuslice
      app.kubernetes.io/component: webhook
  template:
    metadata:
      labels:
        app.kubernetes.io/component: webhook
        app.kubernetes.io/name: gpuslice
    spec:
      serviceAccountName: gpuslice-webhook
      priorityClassName: "gpuslice"
      imagePullSecrets: []
      nodeSelector: {}
      tolerations: []
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: gpuslice
              app.kubernetes.io/component: webhook
      containers:
        - name: webhook
          image: "gpuslice:0.1.0"
          imagePullPolicy: IfNotPresent
          resources: {"limits":{"memory":"512Mi"},"requests":{"cpu":"50m","memory":"192Mi"}}
          terminationMessagePolicy: FallbackToLogsOnError
          startupProbe:
            httpGet: {path: /healthz, port: status}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: status}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: status}
            timeoutSeconds: 10
            failureThreshold: 6
          args:
            - webhook
            - --listen=:10250
            - --health-listen=:8080
            - --namespace=gpuslice-system
            - --self-signed
          ports:
            - {name: https, containerPort: 10250 }
            - {name: status, containerPort: 8080 }
          lifecycle:
            # Keeps serving until the API server has stopped sending requests here.
            preStop:
              sleep: {seconds: 5}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /etc/gpuslice/tls}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tls
          emptyDir: {medium: Memory}
        - {name: tmp, emptyDir: {medium: Memory}}
---
# Source: gpuslice/templates/admission.yaml
# Both rules run the whole mutation, because a rule that skipped a pod is not called again when a
# later webhook injects a container.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: gpuslice
  annotations:
    admissions.enforcer/disabled: "true"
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
      # An error here would refuse a pod without a GPU, so each field is checked before it is read.
      - name: asks-for-a-gpu
        expression: >-
          has(object.metadata.labels) && 'gpuslice.io/gpu-pod' in object.metadata.labels ||
          ['initContainers', 'containers'].exists(group,
            group in object.spec && object.spec[group] != null && object.spec[group].exists(container,
              has(container.resources) && has(container.resources.limits) &&
              container.resources.limits.exists(name,
                container.resources.limits[name] != '0' && name != 'gpuslice.io/driver' &&
                (name.startsWith('gpuslice.io/') || name == 'init.gpuslice.io/slot' || name in [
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
                  'volcano.sh/vgpu-number'])))) ||
          has(object.metadata.annotations) && ['gpuslice.io/request', 'gpu-fraction', 'gpu-fraction-num-devices', 'gpu-memory'].exists(key,
            key in object.metadata.annotations && object.metadata.annotations[key] != '0')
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
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: ["gpuslice-system","kube-system","gpu-operator","nvidia-device-plugin"]}
    # Skips GPU pods that the first rule admitted, at less cost than a condition. That rule takes any pod with this label.
    objectSelector:
      matchExpressions:
        - {key: gpuslice.io/gpu-pod, operator: DoesNotExist}
  - name: debuggers.gpuslice.io
    failurePolicy: Ignore
    timeoutSeconds: 2
    reinvocationPolicy: IfNeeded
    sideEffects: None
    admissionReviewVersions: [v1]
    clientConfig:
      service: {name: gpuslice-webhook, namespace: gpuslice-system, path: /mutate, port: 443}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers]}
  # It changes nothing. It is a mutating rule so that it runs before the API server's own validation,
  # whose error for a fractional amount does not say how to fix it.
  - name: workloads.gpuslice.io
    failurePolicy: Ignore
    timeoutSeconds: 2
    sideEffects: None
    admissionReviewVersions: [v1]
    clientConfig:
      service: {name: gpuslice-webhook, namespace: gpuslice-system, path: /mutate, port: 443}
    rules:
      - apiGroups: [apps]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [deployments, statefulsets, daemonsets]
      - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [jobs, cronjobs]}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: ["gpuslice-system"]}
---
# Source: gpuslice/templates/admission.yaml
# It fails open, so that policies can be fixed while the webhook is down. A bad edit that is stored
# then takes no effect and raises an Event.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: gpuslice
  annotations:
    admissions.enforcer/disabled: "true"
webhooks:
  - name: policies.gpuslice.io
    failurePolicy: Ignore
    timeoutSeconds: 5
    sideEffects: None
    admissionReviewVersions: [v1]
    clientConfig:
      service: {name: gpuslice-webhook, namespace: gpuslice-system, path: /validate-policy, port: 443}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [configmaps]}
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: "gpuslice-system"}
    objectSelector:
      matchExpressions:
        - {key: gpuslice.io/policy, operator: Exists}
---
# Source: gpuslice/templates/holders.yaml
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
# Source: gpuslice/templates/holders.yaml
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
      expression: request.userInfo.username == 'system:serviceaccount:gpuslice-system:gpuslice-agent'
  validations:
    - expression: >-
        oldObject.metadata.?labels[?'gpuslice.io/holder'].hasValue() &&
        oldObject.spec.?nodeName.orValue('') in
          request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) &&
        (object == null || (object.spec == oldObject.spec && object.metadata.labels == oldObject.metadata.labels))
      message: a gpuslice agent may only annotate, release and delete the attach pods of its own node
---
# Source: gpuslice/templates/records.yaml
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
# Source: gpuslice/templates/records.yaml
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
      expression: request.userInfo.username == 'system:serviceaccount:gpuslice-system:gpuslice-agent'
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
# Source: gpuslice/templates/records.yaml
# Likewise for the Lease in which an agent reports usage. The scheduler's is in the same namespace.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-usage
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: "gpuslice-system"}
    resourceRules:
      - {apiGroups: [coordination.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [leases]}
  matchConditions:
    - name: by-an-agent
      expression: request.userInfo.username == 'system:serviceaccount:gpuslice-system:gpuslice-agent'
  validations:
    - expression: >-
        object.metadata.name != 'gpuslice-scheduler' &&
        object.metadata.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
      message: a gpuslice agent may write only the Lease of its own node
---
# Source: gpuslice/templates/records.yaml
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
      expression: request.userInfo.username == 'system:serviceaccount:gpuslice-system:gpuslice-scheduler'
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
# Source: gpuslice/templates/holders.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuslice-holders
spec:
  policyName: gpuslice-holders
  validationActions: [Deny]
---
# Source: gpuslice/templates/holders.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuslice-agent-pods
spec:
  policyName: gpuslice-agent-pods
  validationActions: [Deny]
---
# Source: gpuslice/templates/records.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuslice-records
spec:
  policyName: gpuslice-records
  validationActions: [Deny]
---
# Source: gpuslice/templates/records.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuslice-agent
spec:
  policyName: gpuslice-agent
  validationActions: [Deny]
---
# Source: gpuslice/templates/records.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuslice-usage
spec:
  policyName: gpuslice-usage
  validationActions: [Deny]
---
# Source: gpuslice/templates/records.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuslice-scheduler
spec:
  policyName: gpuslice-scheduler
  validationActions: [Deny]
