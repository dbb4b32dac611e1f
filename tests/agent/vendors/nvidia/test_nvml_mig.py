import types

import pynvml

from agent.vendors.nvidia import nvml_mig
from gpuslice.api import records


def test_an_instances_device_nodes_go_by_its_cards_minor_and_its_two_ids(tmp_path, monkeypatch):
    minors = tmp_path / "mig-minors"
    lines = ["config 1", "gpu0/gi2/access 21", "gpu3/gi2/access 426", "gpu3/gi2/ci0/access 427"]
    minors.write_text("\n".join([*lines, "gpu3/gi2/ci1/access 428", ""]))
    monkeypatch.setattr(nvml_mig, "MINORS", minors)
    answers = {
        "MaxMigDeviceCount": 1,
        "MigDeviceHandleByIndex": None,
        "UUID": "MIG-a",
        "Name": "",
        "GpuInstanceId": 2,
        "ComputeInstanceId": 1,
        "MemoryInfo": types.SimpleNamespace(total=2**30),
        "Attributes": pynvml.c_nvmlDeviceAttributes(gpuInstanceSliceCount=1, computeInstanceSliceCount=1),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", lambda *_, answer=answer: answer)
    (found,) = nvml_mig.instances(None, records.Card("p", "A100", 0, True, minor=3))
    assert found.mig.caps == (426, 428)
