"""The example of every dialect runs, all at once, and sees its share and its tool's variables."""

import pathlib

import yaml

from tests.cluster import workspace
from webhook.dialects import builtin

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples" / "dialects"
CARDS = [("NVIDIA A10", 24), ("NVIDIA A10", 24), ("Tesla T4", 16), ("NVIDIA A100", 80)]
PREFIXES = ("ALIYUN_", "CUDA_", "VOLCANO_", "GPU_", "RUNAI_")
SHARES = {
    "gpushare": [(2048, 0)],
    "elastic-gpu": [(512, 20)],
    "nano-gpu": [(4096, 25)],
    "hami": [(3000, 10)] * 2,
    "volcano-vgpu": [(2000, 15)],
    "volcano-gpu-share": [(1024, 0)],
    "kai": [(20480, 0)],
    "koordinator": [(1024, 10)] * 2,
    "gpu-manager": [(1536, 10)],
}


def variables(name, index):
    """What the pod of that name should see on the card at that index."""
    gib = CARDS[index][1]
    return {
        "gpushare": {
            "ALIYUN_COM_GPU_MEM_CONTAINER": "2",
            "ALIYUN_COM_GPU_MEM_POD": "2",
            "ALIYUN_COM_GPU_MEM_DEV": str(gib),
            "ALIYUN_COM_GPU_MEM_IDX": str(index),
        },
        "hami": {
            "CUDA_DEVICE_MEMORY_LIMIT_0": "3000m",
            "CUDA_DEVICE_MEMORY_LIMIT_1": "3000m",
            "CUDA_DEVICE_SM_LIMIT": "10",
        },
        "volcano-vgpu": {"CUDA_DEVICE_MEMORY_LIMIT_0": "2000m", "CUDA_DEVICE_SM_LIMIT": "15"},
        "volcano-gpu-share": {"VOLCANO_GPU_ALLOCATED": "1024", "VOLCANO_GPU_MEMORY_TOTAL": str(gib * 1024)},
        "kai": {"GPU_PORTION": "0.25", "RUNAI_NUM_OF_GPUS": "0.25"},
    }.get(name, {})


def test_every_dialect_at_once(space):
    uuids = space.use_cards(*({"model": model, "memory": f"{gib}Gi"} for model, gib in CARDS))
    pods = [yaml.safe_load((EXAMPLES / f"{dialect.name}.yaml").read_text()) for dialect in builtin.ALL]
    for pod in pods:
        pod["spec"]["automountServiceAccountToken"] = False
        pod["spec"]["containers"][0]["command"] = ["sh", "-c", workspace.RUN]
    for live in space.run(*pods):
        name = live["metadata"]["name"]
        cards = space.check_placement(live)["main"]
        assert [(mib, core) for _, mib, core in cards] == SHARES[name], name
        seen = {key: value for key, value in space.environment(name).items() if key.startswith(PREFIXES)}
        assert seen == variables(name, uuids.index(cards[0][0])), name
