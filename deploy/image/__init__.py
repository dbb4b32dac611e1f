"""Builds deploy/Dockerfile with buildah, which needs no daemon, on a base that needs no registry."""

import shutil
import ssl
import subprocess
import sys
import tempfile
from pathlib import Path

from deploy.local import layout, messages
from deploy.local.artifacts import cache, images

REPOSITORY = "local/gpuslice"
TAG = "dockerfile"
_DOCKERFILE = layout.CHECKOUT / "deploy" / "Dockerfile"
_SUITE = "bookworm"
_PACKAGES = "python3-venv,libstdc++6"
# mmdebstrap leaves these behind, and they describe the machine that ran it.
_MACHINE_FILES = "etc/apt/sources.list etc/resolv.conf etc/hostname"


def debian_base() -> str:
    """A small Debian with Python, as buildah names it."""

    def build(directory: Path) -> None:
        messages.say(f"making a base image of Debian {_SUITE} in {directory}")
        files = directory / "layer.tar"
        _run(
            *("mmdebstrap", "--variant=essential", f"--include={_PACKAGES}"),
            f'--customize-hook=cd "$1" && rm -f {_MACHINE_FILES}',
            *(_SUITE, files),
        )
        layer = images.read_layer(files)
        images.write(directory / "base.tar", "local/base:1", [layer], {"Env": ["PATH=/usr/sbin:/usr/bin"]})
        files.unlink()

    directory = cache.entry("base", build, [f"{_SUITE} {_PACKAGES}"])
    return f"docker-archive:{directory / 'base.tar'}"


def write(target: Path, base: str) -> None:
    with tempfile.TemporaryDirectory() as work:
        # pip in the build trusts whom this machine trusts. As mounts, neither file becomes part of a layer.
        trusted = ssl.create_default_context().get_ca_certs(binary_form=True)
        Path(work, "pip.pem").write_text("".join(map(ssl.DER_cert_to_PEM_cert, trusted)))
        Path(work, "pip.conf").write_text("[global]\ncert = /etc/pip.pem\n" if trusted else "")
        name = f"{images.FULL_NAME.removesuffix(images.NAME)}{REPOSITORY}:{TAG}"
        _run(
            *("buildah", f"--root={work}/root", f"--runroot={work}/run", "--storage-driver=vfs"),
            *("build", "--isolation=chroot", f"--file={_DOCKERFILE}", f"--build-arg=BASE={base}"),
            *(f"--volume={work}/{file}:/etc/{file}:ro" for file in ("pip.conf", "pip.pem")),
            *(f"--tag=docker-archive:{target}:{name}", layout.CHECKOUT),
        )


def _run(program: str, *arguments: str | Path) -> None:
    if not shutil.which(program):
        raise messages.Unavailable(f"{program} is not on PATH: install it with the system's package manager")
    if status := subprocess.run(
        [program, *arguments], stdin=subprocess.DEVNULL, stdout=sys.stderr
    ).returncode:
        raise messages.ClusterError(f"{program} ended with status {status}: its output is above")
