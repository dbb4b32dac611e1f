"""Builds images as archives for containerd to import, so that no registry is needed."""

import hashlib
import io
import json
import platform
import subprocess
import tarfile
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from agent.vendors.simulated import simulated_usage

NAME = "local/box:1"
FULL_NAME = f"docker.io/{NAME}"  # How the kubelet spells a name that has no registry.
CUDA_LIKE = "local/cuda:1"  # The same files. As NVIDIA's images do, it asks for every card by default.
VARIANTS = {NAME: (), CUDA_LIKE: ("NVIDIA_VISIBLE_DEVICES=all",)}
# The image is also every pod's sandbox, so its command never ends. A bare `sleep` would ignore SIGTERM.
IDLE = "trap 'exit 0' TERM; while :; do sleep 86400 & wait; done"
USE_GPU = f"""#!/bin/sh
# use-gpu MIB [SECONDS [CORE [UUID]]]: uses a simulated card, by default the container's first, for ever.
cards=${{GPUSLICE_CARDS:-$NVIDIA_VISIBLE_DEVICES}}
exec sh -c "trap 'exit 0' TERM; sleep ${{2:-999999}} & wait" \\
    {simulated_usage.MARK} "${{4:-${{cards%%,*}}}}" "${{1:?give the MiB to use}}" "${{3:-0}}"
"""
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


class Layer(NamedTuple):
    archive: Path
    sha256: str


def read_layer(archive: Path) -> Layer:
    with archive.open("rb") as file:
        return Layer(archive, hashlib.file_digest(file, "sha256").hexdigest())


def write_box(target: Path, busybox: Path, name: str) -> None:
    listed = subprocess.run([busybox, "--list"], check=True, capture_output=True, text=True)
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(layer(busybox.read_bytes(), listed.stdout.split()))
        config = {"Env": ["PATH=/bin", *VARIANTS[name]], "Cmd": ["sh", "-c", IDLE]}
        write(target, name, [read_layer(Path(file.name))], config)


def layer(busybox: bytes, applets: Iterable[str]) -> bytes:
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as tar:
        for name, mode in (("bin", 0o755), ("etc", 0o755), ("tmp", 0o1777)):
            directory = tarfile.TarInfo(name)
            directory.type, directory.mode = tarfile.DIRTYPE, mode
            tar.addfile(directory)
        _add_file(tar, "bin/busybox", busybox, mode=0o755)
        _add_file(tar, "etc/passwd", b"root:x:0:0::/:/bin/sh\n")
        _add_file(tar, "bin/use-gpu", USE_GPU.encode(), mode=0o755)
        for applet in sorted(set(applets) - {"busybox"}):
            link = tarfile.TarInfo(f"bin/{applet}")
            link.type, link.linkname = tarfile.SYMTYPE, "busybox"
            tar.addfile(link)
    return content.getvalue()


def write(target: Path, name: str, layers: Sequence[Layer], config: Mapping[str, object]) -> None:
    description = {
        "os": "linux",
        "architecture": ARCHITECTURES.get(platform.machine(), platform.machine()),
        "config": config,
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}" for _, digest in layers]},
    }
    files = [f"{digest}.tar" for _, digest in layers]
    manifest = [{"RepoTags": [FULL_NAME.replace(NAME, name)], "Config": "config.json", "Layers": files}]
    with tarfile.open(target, mode="w") as tar:
        for archive, digest in layers:
            tar.add(archive, f"{digest}.tar")
        _add_file(tar, "config.json", json.dumps(description).encode())
        _add_file(tar, "manifest.json", json.dumps(manifest).encode())


def _add_file(tar: tarfile.TarFile, name: str, data: bytes, *, mode: int = 0o644) -> None:
    member = tarfile.TarInfo(name)
    member.size, member.mode = len(data), mode
    tar.addfile(member, io.BytesIO(data))
