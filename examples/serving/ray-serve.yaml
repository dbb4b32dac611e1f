# KubeRay counts only resources whose name ends in `gpu`, so `num-gpus` tells Ray of the share.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: classifier
spec:
  serveConfigV2: |
    applications:
      - name: classifier
        import_path: classifier:app
        deployments:
          - name: Classifier
            ray_actor_options: {num_gpus: 1}  # all of the worker's share
  rayClusterConfig:
    headGroupSpec:
      rayStartParams: {num-gpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: rayproject/ray:latest-gpu
    workerGroupSpecs:
      - groupName: shares
        replicas: 2
        rayStartParams: {num-gpus: "1"}
        template:
          spec:
            containers:
              - name: worker
                image: rayproject/ray:latest-gpu
                resources:
                  limits:
                    gpuslice.io/memory: 10Gi
