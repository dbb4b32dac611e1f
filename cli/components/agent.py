"""`gpuslice agent`: the device plugin of one node."""

import functools
import pathlib
from typing import Any

import click

from agent import public
from cli import options
from gpuslice.api import records

_PATH = click.Path(path_type=pathlib.Path)
_directory = functools.partial(click.option, type=_PATH, metavar="DIR")


@click.command("agent", context_settings={"show_default": True})
@click.option("--node", envvar="NODE_NAME", show_envvar=True, required=True, help="Name of this node.")
@_directory("--kubelet-dir", default="/var/lib/kubelet", help="The kubelet's root directory.")
@click.option("--cards", "cards_file", type=_PATH, metavar="FILE", help="Simulate these cards, without NVML.")
@_directory("--state-dir", default="/var/lib/gpuslice", help="Holds the agent's lock and its own files.")
@click.option("--node-totals", is_flag=True, help="Show GPU memory and compute as capacity of the node.")
@_directory("--cgroup-root", default="/sys/fs/cgroup", help="The node's cgroups, for limits and attaching.")
@_directory("--mps-dir", default="/run/gpuslice/mps", help="Holds MPS's pipes. Use the node's own path.")
@click.option(
    "--handover",
    type=click.Choice(["auto", *records.HANDOVERS]),
    default="auto",
    help="How containers get their cards. With auto, the agent finds out what the node takes.",
)
@_directory(
    "--cdi-dir",
    "cdi_dirs",
    multiple=True,
    default=public.CDI_DIRS,
    help="Holds the node's CDI specs. The agent writes its own to the last one given.",
)
@click.option(
    "--driver-dir",
    metavar="DIR",
    default="",
    help="The driver on a node without NVIDIA's toolkit. Mount it into the agent at /usr/local/nvidia.",
)
@click.option(
    "--variable-probe",
    type=_PATH,
    metavar="FILE",
    help="Exists if NVIDIA_VISIBLE_DEVICES alone gave a container the node's cards.",
)
@click.option(
    "--preload-library", type=_PATH, metavar="FILE", help="HAMi-core's libvgpu.so, for the level preload."
)
@click.option("--attach", is_flag=True, help="Attach cards to running containers. Needs privilege.")
@click.option("--pod", metavar="NAME", help="The agent's pod, which owns its usage report.")
@options.namespace
@options.health_listen(default=":8082")
@options.claims
@options.kubeconfig
def command(node: str, **others: Any) -> None:
    """Publish a node's cards, hand each container its share, and keep it within that share."""
    if not node.strip():
        fix = "give the name that `kubectl get nodes` shows"
        raise click.BadParameter(f"it is empty; {fix}", param_hint="--node")
    public.serve(node=node, **others)
