import subprocess
import sys

from agent import public


def test_every_offered_module_is_there():
    assert [getattr(public, name).__name__.rpartition(".")[2] for name in public.__all__] == public.__all__
    assert not hasattr(public, "controllers")


def test_the_mps_pod_loads_neither_grpc_nor_the_driver():
    code = "import sys; from agent import public; public.mps_service, public.mps_shm; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "agent.public" in loaded
    assert not {"grpc", "pynvml", "google.protobuf"}.intersection(loaded)
