"""Builds the busybox image as an archive for containerd to import, so that no registry is needed."""

import hashlib
import io
import json
import platform
import subprocess
import tarfile
from collections.abc import Iterable
from pathlib import Path

NAME = "local/box:1"
FULL_NAME = f"docker.io/{NAME}"  # How the kubelet spells a name that has no registry.
CUDA_LIKE = "local/cuda:1"  # The same files. As NVIDIA's images do, it asks for every card by default.
VARIANTS = {NAME: (), CUDA_LIKE: ("NVIDIA_VISIBLE_DEVICES=all",)}
# The image is also every pod's sandbox, so its command never ends. A bare `sleep` would ignore SIGTERM.
IDLE = "trap 'exit 0' TERM; while :; do sleep 86400 & wait; done"
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def box(busybox: Path, name: str = NAME) -> bytes:
    listed = subprocess.run([busybox, "--list"], check=True, capture_output=True, text=True)
    return archive(layer(busybox.read_bytes(), listed.stdout.split()), name)


def layer(busybox: bytes, applets: Iterable[str]) -> bytes:
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as tar:
        for name, mode in (("bin", 0o755), ("etc", 0o755), ("tmp", 0o1777)):
            directory = tarfile.TarInfo(name)
            directory.type, directory.mode = tarfile.DIRTYPE, mode
            tar.addfile(directory)
        _add_file(tar, "bin/busybox", busybox, mode=0o755)
        _add_file(tar, "etc/passwd", b"root:x:0:0::/:/bin/sh\n")
        for applet in sorted(set(applets) - {"busybox"}):
            link = tarfile.TarInfo(f"bin/{applet}")
            link.type, link.linkname = tarfile.SYMTYPE, "busybox"
            tar.addfile(link)
    return content.getvalue()


def archive(files: bytes, name: str = NAME) -> bytes:
    config = {
        "os": "linux",
        "architecture": ARCHITECTURES.get(platform.machine(), platform.machine()),
        "config": {"Env": ["PATH=/bin", *VARIANTS[name]], "Cmd": ["sh", "-c", IDLE]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(files).hexdigest()}"]},
    }
    manifest = [
        {"RepoTags": [FULL_NAME.replace(NAME, name)], "Config": "config.json", "Layers": ["layer.tar"]}
    ]
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as tar:
        _add_file(tar, "layer.tar", files)
        _add_file(tar, "config.json", json.dumps(config).encode())
        _add_file(tar, "manifest.json", json.dumps(manifest).encode())
    return content.getvalue()


def _add_file(tar: tarfile.TarFile, name: str, data: bytes, *, mode: int = 0o644) -> None:
    member = tarfile.TarInfo(name)
    member.size, member.mode = len(data), mode
    tar.addfile(member, io.BytesIO(data))
