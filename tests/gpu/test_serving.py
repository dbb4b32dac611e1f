"""`pytest -m gpu`: the fractions, the level preload, MIG, and a small model that is served within a share.

Set LIBVGPU to the path of HAMi-core's libvgpu.so for the tests of preload. The model has random weights, so
nothing is downloaded.
"""

import importlib.util
import json
import os
import pathlib
import re
import shutil
import subprocess
import sys

import pytest

from agent.model import allocations
from agent.prepare import framework_env, preload
from agent.vendors.nvidia import nvml
from gpuslice.api import names, records, usage_reports
from tests.gpu.measured_cards import larger_than, used_mib
from tests.gpu.test_mps import OUT_OF_MEMORY, client

pytestmark = pytest.mark.gpu

SHARE_MIB = 8192
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "float16",
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_attention_heads": 8,
    "num_hidden_layers": 2,
    "max_position_embeddings": 512,
    "vocab_size": 1024,
}
# Each takes the model's directory and the fraction, and leaves the number of tokens in `made`.
SERVERS = {
    "vllm": """
    import vllm
    engine = vllm.LLM(model, gpu_memory_utilization=fraction, load_format="dummy", skip_tokenizer_init=True)
    wanted = vllm.SamplingParams(max_tokens=8, ignore_eos=True, detokenize=False)
    made = len(engine.generate({"prompt_token_ids": [1, 2, 3]}, wanted)[0].outputs[0].token_ids)
""",
    "sglang": """
    import sglang
    options = {"mem_fraction_static": fraction, "load_format": "dummy", "skip_tokenizer_init": True}
    engine = sglang.Engine(model_path=model, **options)
    answer = engine.generate(input_ids=[1, 2, 3], sampling_params={"max_new_tokens": 8, "ignore_eos": True})
    made = answer["meta_info"]["completion_tokens"]
""",
}
SCRIPT = """import sys
if __name__ == "__main__":
    model, fraction = sys.argv[1], float(sys.argv[2]){}
    print("made", made, flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module")
def card(reported):
    return larger_than(1.5 * SHARE_MIB, reported)


def fractions(card, *levels):
    return framework_env.fractions([records.Share(card.uuid, SHARE_MIB)], [card], levels, ["sglang"])


def budget_mib(card, variables, *levels):
    """What vLLM would take."""
    with client(card, variables, 0, "memory") as (_, line):
        return int(int(line.split()[1]) * float(fractions(card, *levels)[names.FRACTION_VARIABLE]))


def test_the_fraction_of_cudas_total_and_the_context_come_to_the_share(card):
    budget, before = budget_mib(card, {}), used_mib(card)
    with client(card, {}, budget) as (_, line):
        assert line == "allocated"
        assert 0.9 * SHARE_MIB <= used_mib(card) - before <= SHARE_MIB


def test_under_preload_the_card_seems_the_share_and_more_is_refused(card, tmp_path):
    if not (library := os.environ.get("LIBVGPU")):
        pytest.skip("needs HAMi-core: set LIBVGPU to the path of libvgpu.so")
    limiter = preload.Preload(tmp_path, pathlib.Path(library), usage_reports.Usage, print)
    limiter.step([card], None)
    edits = limiter.equip([records.Share(card.uuid, SHARE_MIB)])
    limiter.before_start(allocations.Grant(mounts=tuple(edits.mounts.items())))
    cache = pathlib.Path(
        edits.variables["CUDA_DEVICE_MEMORY_SHARED_CACHE"].replace(preload.HOME, edits.mounts[preload.HOME])
    )
    outside = {"LD_PRELOAD": edits.mounts[preload.LIBRARY], "CUDA_DEVICE_MEMORY_SHARED_CACHE": str(cache)}
    variables = {**edits.variables, **outside}

    budget = budget_mib(card, variables, records.PRELOAD)
    assert budget == pytest.approx(SHARE_MIB - 640, abs=2)
    assert cache.exists()  # which is how the watchdog knows that the library was loaded
    with client(card, variables, budget) as (_, first), client(card, variables, 1024) as (_, second):
        assert (first, second) == ("allocated", OUT_OF_MEMORY)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("package", "variable"), [("vllm", names.FRACTION_VARIABLE), ("sglang", names.FREE_FRACTION_VARIABLE)]
)
def test_a_small_model_is_served_within_a_share(card, package, variable, tmp_path):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}: it is not installed")
    (tmp_path / "config.json").write_text(json.dumps(MODEL))
    (tmp_path / "serve.py").write_text(SCRIPT.format(SERVERS[package]))
    command = [sys.executable, tmp_path / "serve.py", tmp_path, fractions(card)[variable]]
    offline, before = {"CUDA_VISIBLE_DEVICES": card.uuid, "HF_HUB_OFFLINE": "1"}, used_mib(card)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env={**os.environ, **offline}, **pipes) as process:
        assert next((line for line in process.stdout if line.startswith("made ")), None) == "made 8\n"
        assert SHARE_MIB / 2 <= used_mib(card) - before <= SHARE_MIB


@pytest.fixture(scope="module")
def listed_instances():
    """The profile of each, by UUID."""
    if not shutil.which("nvidia-smi"):
        pytest.skip("needs an NVIDIA card: nvidia-smi is not installed")
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    found = {uuid: profile for profile, uuid in re.findall(r"MIG (\d+g\S+) +Device.*UUID: (\S+)\)", listing)}
    return found or pytest.skip("needs a card with MIG instances")


def test_mig_instances_are_those_of_nvidia_smi_and_cuda_finds_their_memory(listed_instances):
    instances = [found for found in nvml.Driver().read().cards if found.mig]
    assert {found.uuid: found.model.split()[-1] for found in instances} == listed_instances
    assert all(found.mig.caps for found in instances)
    before = used_mib(instances[0])
    with client(instances[0], {}, 1024, "memory") as (_, line):
        assert int(line.split()[1]) == pytest.approx(instances[0].memory_mib, rel=0.02)
        assert used_mib(instances[0]) - before >= 1024
