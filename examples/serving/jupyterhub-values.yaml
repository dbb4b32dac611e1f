# Values for JupyterHub's Helm chart. Each user chooses a share when their server starts.
singleuser:
  profileList:
    - display_name: 4 GiB of a GPU
      kubespawner_override:
        extra_resource_limits: {gpuslice.io/memory: 4Gi}
        extra_annotations: {gpuslice.io/frameworks: "jax,tensorflow,pytorch"}
    - display_name: A whole GPU
      kubespawner_override:
        extra_resource_limits: {gpuslice.io/cards: "1"}
