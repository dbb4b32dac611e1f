"""The dialects: what the resources and annotations of each other GPU sharing tool mean.

To add one, declare it here and put it in `ALL`. Then add its name and resources to
`policies/api/schema.py`, and its resources to the first rule of `deploy/chart/templates/admission.yaml`.
Tests fail until all three agree.
"""

from gpuslice.api import names, records
from webhook.dialects.declarations import Dialect, Role

NVIDIA_GPU = "nvidia.com/gpu"

_MODEL_CHOICES = {"nvidia.com/use-gputype": names.MODELS, "nvidia.com/nouse-gputype": names.EXCLUDE_MODELS}
_CUDA_LIMITS = (
    records.Variable("CUDA_DEVICE_MEMORY_LIMIT", "memory", text="m", each_card=True),
    records.Variable("CUDA_DEVICE_SM_LIMIT", "core"),
)

GPUSHARE = Dialect(
    "gpushare",
    {"aliyun.com/gpu-mem": Role.MEMORY},
    unit_mib=1024,
    one_card_for_the_pod=True,
    strategy="binpack",
    variables=(
        records.Variable("ALIYUN_COM_GPU_MEM_CONTAINER", "memory"),
        records.Variable("ALIYUN_COM_GPU_MEM_POD", "podMemory"),
        records.Variable("ALIYUN_COM_GPU_MEM_DEV", "cardMemory"),
        records.Variable("ALIYUN_COM_GPU_MEM_IDX", "cardIndex"),
    ),
    variables_in_unit=True,
    scheduler="gpushare-scheduler",
)

ELASTIC_GPU = Dialect(
    "elastic-gpu",
    {
        "elasticgpu.io/gpu-core": Role.CORE,
        "elasticgpu.io/gpu-memory": Role.MEMORY,
        "elasticgpu.com/gpu-core": Role.CORE,
        "elasticgpu.com/gpu-memory": Role.MEMORY,
        "elasticgpu.com/gpu-percent": Role.CORE,
        "elastic-gpu/gpu-percent": Role.CORE,
    },
    whole_cards_take_all_memory=True,
    scheduler="elastic-gpu-scheduler",
)

NANO_GPU = Dialect(
    "nano-gpu",
    {
        "nano-gpu/gpu-percent": Role.CORE,
        "nano-gpu.io/gpu-core": Role.CORE,
        "nano-gpu.io/gpu-memory": Role.MEMORY,
    },
    whole_cards_take_all_memory=True,
    scheduler="nano-gpu-scheduler",
)

HAMI = Dialect(
    "hami",
    {
        NVIDIA_GPU: Role.CARDS,
        "nvidia.com/gpumem": Role.MEMORY,
        "nvidia.com/gpumem-percentage": Role.MEMORY_PERCENT,
        "nvidia.com/gpucores": Role.CORE,
        "nvidia.com/priority": Role.PRIORITY,
    },
    per_card=True,
    winner=Role.MEMORY,
    default_memory_percent=100,
    all_memory_takes_all_compute=True,
    all_compute_is_exclusive=True,
    strategy="spread",
    choices={
        **_MODEL_CHOICES,
        "nvidia.com/use-gpuuuid": names.UUIDS,
        "nvidia.com/nouse-gpuuuid": names.EXCLUDE_UUIDS,
        "hami.io/gpu-scheduler-policy": names.STRATEGY,
        "hami.io/node-scheduler-policy": None,
        "hami.io/device-scoring-weights": None,
        "nvidia.com/numa-bind": None,
        "nvidia.com/vgpu-mode": None,
    },
    variables=(*_CUDA_LIMITS, records.Variable("CUDA_TASK_PRIORITY", "priority")),
    scheduler="hami-scheduler",
)

VOLCANO_VGPU = Dialect(
    "volcano-vgpu",
    {
        "volcano.sh/vgpu-number": Role.CARDS,
        "volcano.sh/vgpu-memory": Role.MEMORY,
        "volcano.sh/vgpu-memory-percentage": Role.MEMORY_PERCENT,
        "volcano.sh/vgpu-cores": Role.CORE,
    },
    per_card=True,
    winner=Role.MEMORY_PERCENT,
    unset_percent=101,
    default_memory_percent=100,
    choices={
        **_MODEL_CHOICES,
        "volcano.sh/vgpu-use-gpuuuid": names.UUIDS,
        "volcano.sh/vgpu-nouse-gpuuuid": names.EXCLUDE_UUIDS,
        "volcano.sh/vgpu-podgroup-policy": names.STRATEGY,
        "volcano.sh/vgpu-mode": None,
    },
    allowing_ends_denying=True,
    variables=_CUDA_LIMITS,
)

VOLCANO_GPU_SHARE = Dialect(
    "volcano-gpu-share",
    {"volcano.sh/gpu-memory": Role.MEMORY, "volcano.sh/gpu-number": Role.CARDS},
    cards_stand_alone=True,
    one_card_for_the_pod=True,
    variables=(
        records.Variable("VOLCANO_GPU_ALLOCATED", "memory"),
        records.Variable("VOLCANO_GPU_MEMORY_TOTAL", "cardMemory"),
    ),
)

KAI = Dialect(
    "kai",
    {
        "gpu-fraction": Role.MEMORY_FRACTION,
        "gpu-memory": Role.MEMORY,
        "gpu-fraction-num-devices": Role.CARDS,
    },
    container_annotation="gpu-fraction-container-name",
    per_card=True,
    needs_memory=True,
    variables=(records.Variable("GPU_PORTION", "portion"), records.Variable("RUNAI_NUM_OF_GPUS", "portion")),
)

KOORDINATOR = Dialect(
    "koordinator",
    {
        "koordinator.sh/gpu.shared": Role.CARDS,
        "koordinator.sh/gpu-memory": Role.MEMORY,
        "koordinator.sh/gpu-memory-ratio": Role.MEMORY_PERCENT,
        "koordinator.sh/gpu-core": Role.CORE,
        "koordinator.sh/gpu": Role.PERCENT,
    },
    unit_mib=None,
    needs_memory=True,
    one_card_for_the_pod=True,
    strategy="spread",
)

GPU_MANAGER = Dialect(
    "gpu-manager",
    {"tencent.com/vcuda-core": Role.CORE, "tencent.com/vcuda-memory": Role.MEMORY},
    unit_mib=256,
    whole_cards_take_all_memory=True,
    part_needs_both=True,
    strategy="binpack",
    choices={"tencent.com/vcuda-core-limit": None},
)

ALL = (GPUSHARE, ELASTIC_GPU, NANO_GPU, HAMI, VOLCANO_VGPU, VOLCANO_GPU_SHARE, KAI, KOORDINATOR, GPU_MANAGER)
