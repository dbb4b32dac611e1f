"""What the command line uses of the agent. Imports are late, so the MPS pod loads neither gRPC nor NVML."""

import pathlib
import signal
import threading
from collections.abc import Sequence
from typing import Any

from gpuslice.api import records
from gpuslice.server import addresses, logs

CDI_DIRS = (pathlib.Path("/etc/cdi"), pathlib.Path("/var/run/cdi"))


def serve(
    *,
    node: str,
    kubelet_dir: pathlib.Path,
    cards_file: pathlib.Path | None,
    node_totals: bool,
    cgroup_root: pathlib.Path,
    mps_dir: pathlib.Path,
    attach: bool,
    pod: str | None,
    health_listen: addresses.Address,
    kubeconfig: pathlib.Path | None,
    handover: str = "auto",
    cdi_dirs: Sequence[pathlib.Path] = CDI_DIRS,
    driver_dir: str = "",
    variable_probe: pathlib.Path | None = None,
    **options: Any,
) -> None:
    """Runs the agent until it is stopped. The other `options` are those of `main.run`."""
    from agent import detect, main
    from agent.handover import injector, node_facts
    from agent.node import kubelet
    from gpuslice.k8s import kube
    from policies.cache import policy_informer

    logs.configure("agent")
    stopped = _stop_on_signal()
    hardware = detect.Hardware(cards_file, node, cgroup_root, mps_dir.absolute())
    hardware.source.read()  # so that a fault in the cards is named before any in the cluster
    api = kube.connect(kubeconfig)
    policies = policy_informer.follow(api, options["namespace"], cards_only=True)
    facts = node_facts.Node(cdi_dirs, driver_dir, hardware.driver_version)
    chosen = injector.Handover(facts, "" if handover == "auto" else handover, stopped.set)
    probed = bool(variable_probe and variable_probe.exists())
    # In the other modes, the node's runtime cannot find a card by its UUID.
    by_variable = (records.ENVVAR, records.CDI) if probed else (records.ENVVAR,) if cards_file else ()
    main.run(
        api=api,
        node=node,
        source=hardware.source,
        meter=hardware.meter,
        make_means=hardware.make_means,
        attaching=hardware.for_attaching() if attach else None,
        paths=kubelet.Paths(kubelet_dir.absolute()),
        health_address=health_listen,
        stopped=stopped,
        policies=policies,
        totals_under=policies if node_totals else None,
        own_pod=pod,
        handover=chosen,
        by_variable=lambda: chosen.mode in by_variable,
        **options,
    )


def serve_mps(directory: pathlib.Path, shm_mib: int | None) -> None:
    """Runs the MPS pod until it is stopped. With `shm_mib`, it only mounts the shared memory."""
    from agent.vendors.nvidia import mps_service, mps_shm

    logs.configure("mps")
    if shm_mib:
        mps_shm.mount(directory, shm_mib)
    else:
        mps_service.run(directory, _stop_on_signal())


def _stop_on_signal() -> threading.Event:
    stopped = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopped.set())
    return stopped
