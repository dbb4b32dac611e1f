"""`gpuslice agent`: the device plugin of one node."""

import pathlib
import signal
import threading

import click

from agent import public
from cli import options
from gpuslice.api import records
from gpuslice.server import addresses

_PATH = click.Path(path_type=pathlib.Path)
_CDI_DIRS = (pathlib.Path("/etc/cdi"), pathlib.Path("/var/run/cdi"))


@click.command("agent", context_settings={"show_default": True})
@click.option("--node", envvar="NODE_NAME", show_envvar=True, required=True, help="Name of this node.")
@click.option(
    "--kubelet-dir",
    type=_PATH,
    metavar="DIR",
    default="/var/lib/kubelet",
    help="The kubelet's root directory.",
)
@click.option(
    "--cards", "cards_file", type=_PATH, metavar="FILE", help="Simulate these cards; else use NVML."
)
@click.option(
    "--state-dir",
    type=_PATH,
    metavar="DIR",
    default="/var/lib/gpuslice",
    help="Holds the lock that keeps two agents from serving one node.",
)
@click.option("--node-totals", is_flag=True, help="Show GPU memory and compute as capacity of the node.")
@click.option(
    "--cgroup-root",
    type=_PATH,
    metavar="DIR",
    default="/sys/fs/cgroup",
    help="The node's cgroups, on which the driver's memory limits are set.",
)
@click.option(
    "--mps-dir",
    type=_PATH,
    metavar="DIR",
    default="/run/gpuslice/mps",
    help="Holds the pipes of MPS daemons. It must have the same path on the node.",
)
@click.option(
    "--handover",
    type=click.Choice(["auto", *records.HANDOVERS]),
    default="auto",
    help="How containers get their cards. With auto, the agent finds out what the node takes.",
)
@click.option(
    "--cdi-dir",
    "cdi_dirs",
    type=_PATH,
    metavar="DIR",
    multiple=True,
    default=_CDI_DIRS,
    help="Holds the node's CDI specs. The agent writes its own to the last one given.",
)
@click.option(
    "--driver-dir",
    metavar="DIR",
    default="",
    help="The driver on a node without NVIDIA's toolkit. Mount it into the agent at /usr/local/nvidia.",
)
@click.option("--attach", is_flag=True, help="Attach cards to running containers. Needs privilege.")
@click.option("--pod", metavar="NAME", help="The agent's pod, which owns its usage report.")
@options.namespace
@options.health_listen(default=":8082")
@options.kubeconfig
def command(
    node: str,
    kubelet_dir: pathlib.Path,
    cards_file: pathlib.Path | None,
    state_dir: pathlib.Path,
    node_totals: bool,
    cgroup_root: pathlib.Path,
    mps_dir: pathlib.Path,
    attach: bool,
    pod: str | None,
    namespace: str,
    health_listen: addresses.Address,
    kubeconfig: pathlib.Path | None,
    handover: str = "auto",
    cdi_dirs: tuple[pathlib.Path, ...] = _CDI_DIRS,
    driver_dir: str = "",
) -> None:
    """Publish a node's cards, hand each container its share, and keep it within that share."""
    from gpuslice.k8s import kube
    from gpuslice.server import logs
    from policies.cache import policy_informer

    if not node.strip():
        raise click.BadParameter(
            "it is empty; give the name that `kubectl get nodes` shows", param_hint="--node"
        )
    logs.configure("agent")
    stopped = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopped.set())
    hardware = public.detect.Hardware(cards_file, node, cgroup_root, mps_dir.absolute())
    hardware.source.read()  # so that a fault in the cards is named before any in the cluster
    api = kube.connect(kubeconfig)
    policies = policy_informer.follow(api, namespace, cards_only=True)
    facts = public.node_facts.Node(cdi_dirs, driver_dir, hardware.driver_version)
    public.main.serve(
        api=api,
        node=node,
        hardware=hardware,
        paths=public.kubelet.Paths(kubelet_dir.absolute()),
        state_dir=state_dir,
        health_address=health_listen,
        stopped=stopped,
        policies=policies,
        totals_under=policies if node_totals else None,
        namespace=namespace,
        own_pod=pod,
        attach=attach,
        handover=public.injector.Handover(facts, "" if handover == "auto" else handover, stopped.set),
    )
