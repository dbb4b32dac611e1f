"""`gpuslice mps`: what the MPS pod of one node runs."""

import pathlib

import click

from agent import public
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
    public.serve_mps(mps_dir.absolute(), None if mount_shm is None else _size_mib(mount_shm))


def _size_mib(size: str) -> int:
    try:
        size_mib = units.parse_quantity(size) // units.MIB
    except units.QuantityError as error:
        raise click.BadParameter(str(error), param_hint="--mount-shm") from error
    if size_mib < 1:  # to the kernel, a size of 0 is no limit
        raise click.BadParameter(f"{size!r} is under 1Mi; write one such as 8Gi", param_hint="--mount-shm")
    return size_mib
