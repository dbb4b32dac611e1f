# Only a PriorityClass can stop a pod from preempting others.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: gpuslice-probe}
value: -1
preemptionPolicy: Never
description: The pods of `gpuslice doctor --probe`, which never preempt another pod.
