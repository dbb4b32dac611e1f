"""Builds the guest's system from Debian's packages, once."""

import shutil
from pathlib import Path

from deploy.local import layout, messages, programs
from deploy.local.artifacts import cache

# A reload of its systemd, 252, rewrites containers' device rules. Trixie's 257 leaves them, which tests less.
SUITE = "bookworm"
PACKAGES = ("linux-image-cloud-amd64", "systemd-sysv", "dbus", "iproute2")


def system() -> Path:
    """A directory with `vmlinuz` and `disk`."""
    return cache.entry("vm", _build, [repr((SUITE, PACKAGES))])


def _build(directory: Path) -> None:
    messages.say(f"building a guest from Debian {SUITE} in {directory}")
    root = directory / "root"
    # With mounts of its own, so that a build that is killed leaves none in the cache.
    options = ("--variant=essential", f"--include={','.join(PACKAGES)}")
    _run("unshare", "--mount", "mmdebstrap", *options, SUITE, root)
    shutil.copyfile(root / "vmlinuz", directory / "vmlinuz")
    _run("mke2fs", "-t", "ext4", "-d", root, directory / "disk", "8G")
    shutil.rmtree(root)


def _run(*command: str | Path) -> None:
    programs.run([*layout.ENDS_WITH_PARENT, *command], "cannot build the guest")
