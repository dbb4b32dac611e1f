"""What each tool's names mean."""

from gpuslice.api import names, records
from webhook.dialects import declarations

NVIDIA_GPU = "nvidia.com/gpu"

_Role = declarations.Role
_MODEL_CHOICES = {"nvidia.com/use-gputype": names.MODELS, "nvidia.com/nouse-gputype": names.EXCLUDE_MODELS}
_CUDA_LIMITS = (
    records.Variable("CUDA_DEVICE_MEMORY_LIMIT", "memory", text="m", each_card=True),
    records.Variable("CUDA_DEVICE_SM_LIMIT", "core"),
)

GPUSHARE = declarations.Dialect(
    "gpushare",
    {"aliyun.com/gpu-mem": _Role.MEMORY},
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
)

ELASTIC_GPU = declarations.Dialect(
    "elastic-gpu",
    {
        "elasticgpu.io/gpu-core": _Role.CORE,
        "elasticgpu.io/gpu-memory": _Role.MEMORY,
        "elasticgpu.com/gpu-core": _Role.CORE,
        "elasticgpu.com/gpu-memory": _Role.MEMORY,
        "elasticgpu.com/gpu-percent": _Role.CORE,
        "elastic-gpu/gpu-percent": _Role.CORE,
    },
    whole_cards_take_all_memory=True,
)

NANO_GPU = declarations.Dialect(
    "nano-gpu",
    {
        "nano-gpu/gpu-percent": _Role.CORE,
        "nano-gpu.io/gpu-core": _Role.CORE,
        "nano-gpu.io/gpu-memory": _Role.MEMORY,
    },
    whole_cards_take_all_memory=True,
)

HAMI = declarations.Dialect(
    "hami",
    {
        NVIDIA_GPU: _Role.CARDS,
        "nvidia.com/gpumem": _Role.MEMORY,
        "nvidia.com/gpumem-percentage": _Role.MEMORY_PERCENT,
        "nvidia.com/gpucores": _Role.CORE,
        "nvidia.com/priority": _Role.PRIORITY,
    },
    per_card=True,
    winner=_Role.MEMORY,
    default_memory_percent=100,
    all_memory_takes_all_compute=True,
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
)

VOLCANO_VGPU = declarations.Dialect(
    "volcano-vgpu",
    {
        "volcano.sh/vgpu-number": _Role.CARDS,
        "volcano.sh/vgpu-memory": _Role.MEMORY,
        "volcano.sh/vgpu-memory-percentage": _Role.MEMORY_PERCENT,
        "volcano.sh/vgpu-cores": _Role.CORE,
    },
    per_card=True,
    winner=_Role.MEMORY_PERCENT,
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

VOLCANO_GPU_SHARE = declarations.Dialect(
    "volcano-gpu-share",
    {"volcano.sh/gpu-memory": _Role.MEMORY, "volcano.sh/gpu-number": _Role.CARDS},
    cards_stand_alone=True,
    one_card_for_the_pod=True,
    variables=(
        records.Variable("VOLCANO_GPU_ALLOCATED", "memory"),
        records.Variable("VOLCANO_GPU_MEMORY_TOTAL", "cardMemory"),
    ),
)

KAI = declarations.Dialect(
    "kai",
    {
        "gpu-fraction": _Role.MEMORY_FRACTION,
        "gpu-memory": _Role.MEMORY,
        "gpu-fraction-num-devices": _Role.CARDS,
    },
    container_annotation="gpu-fraction-container-name",
    per_card=True,
    needs_memory=True,
    variables=(records.Variable("GPU_PORTION", "portion"), records.Variable("RUNAI_NUM_OF_GPUS", "portion")),
)

KOORDINATOR = declarations.Dialect(
    "koordinator",
    {
        "koordinator.sh/gpu.shared": _Role.CARDS,
        "koordinator.sh/gpu-memory": _Role.MEMORY,
        "koordinator.sh/gpu-memory-ratio": _Role.MEMORY_PERCENT,
        "koordinator.sh/gpu-core": _Role.CORE,
        "koordinator.sh/gpu": _Role.PERCENT,
    },
    unit_mib=None,
    needs_memory=True,
    one_card_for_the_pod=True,
    strategy="spread",
)

GPU_MANAGER = declarations.Dialect(
    "gpu-manager",
    {"tencent.com/vcuda-core": _Role.CORE, "tencent.com/vcuda-memory": _Role.MEMORY},
    unit_mib=256,
    whole_cards_take_all_memory=True,
    part_needs_both=True,
    strategy="binpack",
    choices={"tencent.com/vcuda-core-limit": None},
)

ALL = (GPUSHARE, ELASTIC_GPU, NANO_GPU, HAMI, VOLCANO_VGPU, VOLCANO_GPU_SHARE, KAI, KOORDINATOR, GPU_MANAGER)
