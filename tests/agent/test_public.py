import subprocess
import sys


def test_the_mps_pod_loads_neither_grpc_nor_the_driver(tmp_path):
    code = f"""
import sys
from agent.vendors.nvidia import mps_service
from cli import main
mps_service.run = lambda *_: print(*sys.modules)
main.main(["mps", "--mps-dir={tmp_path}"])
"""
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "agent.public" in loaded
    assert not {"grpc", "pynvml", "google.protobuf"}.intersection(loaded)
