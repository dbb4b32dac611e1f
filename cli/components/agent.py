"""`gpuslice agent`: the device plugin of one node."""

import pathlib
import signal
import threading

import click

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
@click.option("--node-totals", is_flag=True, help="Advertise memory, core and the rest in the node's status.")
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
@click.option("--attach", is_flag=True, help="Give running containers their holders' cards. Needs privilege.")
@click.option("--pod", metavar="NAME", help="Its own pod, with which its report of usage is removed.")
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
    """Publish a node's cards, hand each container its share, and hold it to that."""
    from agent import detect, main
    from agent.handover import injector, node_facts
    from agent.model import cards
    from agent.node import kubelet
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
    try:
        machine = detect.Hardware(cards_file, node, cgroup_root, mps_dir.absolute())
        machine.source.read()  # a fault in the cards is named before any in the cluster
        api = kube.connect(kubeconfig)
        policies = policy_informer.follow(api, namespace, cards_only=True)
        seen = node_facts.Node(cdi_dirs, driver_dir, machine.driver_version)
        main.run(
            api=api,
            node=node,
            source=machine.source,
            paths=kubelet.Paths(kubelet_dir.absolute()),
            state_dir=state_dir,
            health_address=health_listen,
            stopped=stopped,
            totals_under=policies if node_totals else None,
            policies=policies,
            meter=machine.meter,
            make_means=machine.make_means,
            namespace=namespace,
            own_pod=pod,
            attaching=machine.for_attaching() if attach else None,
            handover=injector.Handover(seen, "" if handover == "auto" else handover, stopped.set),
        )
    except (cards.CardsError, kube.ApiError, main.StartError) as error:
        raise click.ClickException(str(error)) from error
