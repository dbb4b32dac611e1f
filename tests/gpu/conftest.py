import csv
import shutil
import subprocess

import pytest


@pytest.fixture(scope="module")
def reported():
    """By UUID: model, total MiB and reserved MiB."""
    if not shutil.which("nvidia-smi"):
        pytest.skip("needs an NVIDIA card: nvidia-smi is not installed")
    query = [
        "--query-gpu=uuid,name,memory.total,memory.reserved,mig.mode.current",
        "--format=csv,noheader,nounits",
    ]
    result = subprocess.run(["nvidia-smi", *query], capture_output=True, text=True)
    if result.returncode:
        pytest.skip(f"needs an NVIDIA card: nvidia-smi says {(result.stdout + result.stderr).strip()}")
    rows = csv.reader(result.stdout.splitlines(), skipinitialspace=True)
    found = {
        uuid: (model, int(total), int(kept))
        for uuid, model, total, kept, mig in rows
        if total.isdecimal() and mig != "Enabled"
    }
    if not found:
        pytest.skip("needs an NVIDIA card with memory of its own, and without MIG")
    return found
