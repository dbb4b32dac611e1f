# KServe picks its GPU image only for nvidia.com/gpu, so name that image. Its runtime passes the flag on to vLLM.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: qwen
spec:
  predictor:
    model:
      name: kserve-container
      modelFormat: {name: huggingface}
      image: kserve/huggingfaceserver:latest-gpu
      storageUri: hf://Qwen/Qwen2.5-1.5B-Instruct
      args: [--gpu-memory-utilization=$(GPUSLICE_MEMORY_FRACTION)]
      resources:
        limits:
          gpuslice.io/memory: 20Gi
