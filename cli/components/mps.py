"""`gpuslice mps`: what the MPS pod of one node runs."""

import pathlib
import signal
import threading

import click

from agent import public
from gpuslice.server import logs
from gpuslice.text import units


@click.command("mps")
@click.option(
    "--mps-dir",
    type=click.Path(file_okay=False, path_type=pathlib.Path),
    metavar="DIR",
    default="/run/gpuslice/mps",
    help="Shared with the agent. It must have the same path on the node.",
)
@click.option(
    "--mount-shm",
    metavar="SIZE",
    help="Only mount a tmpfs of this size, such as 8Gi, at DIR/shm, and end. Needs privilege.",
)
def command(mps_dir: pathlib.Path, mount_shm: str | None) -> None:
    """Run NVIDIA's MPS daemons for the cards that a node's agent names."""
    logs.configure("mps")
    if mount_shm is not None:
        _mount(mps_dir.absolute(), mount_shm)
        return
    stopped = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopped.set())
    public.mps_service.run(mps_dir.absolute(), stopped)


def _mount(directory: pathlib.Path, size: str) -> None:
    try:
        size_mib = units.parse_quantity(size) // units.MIB
    except units.QuantityError as error:
        raise click.BadParameter(str(error), param_hint="--mount-shm") from error
    if size_mib < 1:  # to the kernel, a size of 0 is no limit
        raise click.BadParameter(f"{size!r} is under 1Mi; write one such as 8Gi", param_hint="--mount-shm")
    public.mps_shm.mount(directory, size_mib)
