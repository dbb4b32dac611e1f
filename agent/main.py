"""Builds the agent around one `NodeState`, starts its loops, and serves the kubelet until told to stop."""

import contextlib
import functools
import pathlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

from agent import metrics
from agent.attach import controller
from agent.controllers import (
    capacity_publisher,
    health_events,
    inventory,
    other_plugins,
    usage_lease,
    usage_monitor,
    watchdog,
)
from agent.deviceplugin import allocate, plugin, shutdown
from agent.dra import plugin as dra_plugin
from agent.dra import slices
from agent.handover import injector
from agent.model import cards, vendor
from agent.model.limiters import Limiter
from agent.node import events, files, kubelet, pod_cache
from agent.node.state import NodeState
from agent.prepare import enforcement, preload
from gpuslice import errors
from gpuslice.api import names, records
from gpuslice.k8s import kube
from gpuslice.server import addresses, healthz
from policies.cache import policy_informer

_TICK_SECONDS = 0.1
_SOCKET_SECONDS = 5.0  # a kubelet that is just starting opens its sockets by then


MakeMeans = Callable[[vendor.RulesFor, events.Reporter], Sequence[Limiter]]


class StartError(errors.UserError):
    """The agent cannot run here. The text says what to do."""


def run(
    *,
    api: kube.Client,
    node: str,
    source: cards.Source,
    paths: kubelet.Paths,
    state_dir: pathlib.Path,
    health_address: addresses.Address,
    stopped: threading.Event,
    policies: policy_informer.PolicyInformer | None = None,
    totals_under: policy_informer.PolicyInformer | None = None,
    namespace: str = names.NAMESPACE,
    own_pod: str | None = None,
    meter: cards.Meter | None = None,
    make_means: MakeMeans = lambda *_: (),
    attaching: controller.Machine | None = None,
    handover: injector.Handover | None = None,
    by_variable: Callable[[], bool] = lambda: False,
    preload_library: pathlib.Path | None = None,
    claims: bool = False,
) -> None:
    """With `totals_under`, the node's status shows the capacity that its cards have under those policies."""
    state = NodeState(pod_cache.NodePods(api, node), policies)
    node_kubelet, reporter = kubelet.Kubelet(paths), events.Reporter(api, node)

    # Which cards are offered, and at which levels.
    operator = other_plugins.OperatorPlugin(api)
    others = other_plugins.OtherPlugins(
        paths,
        state_dir / "rivals.json",
        lambda: state.node,
        state.pods.unfinished,
        operator_plugin=operator.is_enabled,
        pods=state.pods.live,
    )
    limiters = _with_preload(
        make_means(state.rules_for, reporter), state_dir, preload_library, state, reporter
    )
    levels = enforcement.Levels(limiters, state.is_watched, warn=reporter.warn, by_variable=by_variable)
    published = slices.Slices(api, node, state, state_dir / "dra-drivers.json") if claims else None
    state.card_filters = [*(part.withhold for part in (others, published, handover) if part), levels.label]
    unread = functools.partial(_unread, operator, published)

    # What the kubelet calls.
    def read_again() -> None:
        publisher.read()

    new_allocator = functools.partial(
        allocate.Allocator,
        node_kubelet,
        state.pods,
        state.current_cards,
        allocate.Timeouts(),
        levels,
        handover,
        read_again,
    )
    plugins = _plugins(paths, new_allocator, handover if attaching else None)

    # The loops.
    def takes_pods() -> bool:
        return not (stopped.is_set() or plugins.not_ready() or unread())

    publisher: inventory.Publisher = inventory.Publisher(
        api, node, source, takes_pods, attaches=bool(attaching), handover=handover, state=state
    )
    judge = watchdog.Watchdog(api, reporter, state.policies)
    monitor = usage_monitor.UsageMonitor(meter, state.current_cards, state.pods, node_kubelet, judge, state)
    starts = [
        publisher.start,
        capacity_publisher.CapacityPublisher(api, publisher, state.pods, totals_under).start,
        health_events.HealthEvents(api, lambda: state.detected.cards, state.pods.live).start,
    ]
    if meter:
        lease = usage_lease.LeaseWriter(
            api, namespace, node, lambda: state.usage, lambda: state.pods.named(f"{namespace}/{own_pod}")
        )
        starts.append(lease.start)
    if attaching:
        sources = (state.pods, node_kubelet.entries, state.current_cards, lambda: state.usage)
        attacher = controller.Reconciler(api, *sources, reporter, attaching)
        starts.append(attacher.start)

    def not_ready() -> str | None:
        return plugins.not_ready() or unread() or publisher.not_ready()

    # Start in order, and undo it in reverse. The loops outlast `stopped`, since draining needs them.
    _require_sockets(paths, stopped)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_status_port(health_address, node, state, not_ready))
        stack.enter_context(_sole_agent(state_dir, stopped))
        if stopped.is_set():
            return
        state.current_cards()  # before registering, which makes the kubelet rewrite its checkpoint
        ended = threading.Event()
        stack.callback(state.pods.watch.start().stop)
        for stop in (levels.stop, ended.set, publisher.watch.stop, operator.stop, plugins.stop):
            stack.callback(stop)
        _serve_claims(stack, published, dra_plugin.Plugin(api, paths, state.pods), ended)
        monitor.start(limiters, ended)
        for start in starts:
            start(ended)
        plugins.start(ended)  # It waits for no watch: containers must restart while the API server is away.
        # Polled, because a signal handler that sets an Event can deadlock with a wait for it on this thread.
        while not stopped.is_set():
            _check(plugins)
            time.sleep(_TICK_SECONDS)
        if state.node:
            shutdown.drain(lambda: publisher.published_draining, state.pods.starting, lambda: _check(plugins))


def _unread(operator: other_plugins.OperatorPlugin, published: slices.Slices | None) -> str | None:
    return operator.not_ready() or (published.not_ready() if published else None)


def _serve_claims(
    stack: contextlib.ExitStack,
    published: slices.Slices | None,
    preparing: dra_plugin.Plugin,
    ended: threading.Event,
) -> None:
    if not published:
        return
    stack.callback(published.watch.stop)
    stack.callback(preparing.stop)
    published.start(ended)
    preparing.start(ended)


def _plugins(
    paths: kubelet.Paths,
    new_allocator: Callable[[], allocate.Allocator],
    for_attaching: injector.Handover | None,
) -> plugin.Plugins:
    resources = [plugin.Plugin(paths, new_allocator)]
    if for_attaching:
        resources.append(plugin.Plugin(paths, lambda: injector.DriverOnly(for_attaching), plugin.DRIVER))
    return plugin.Plugins(resources)


def _with_preload(
    means: Sequence[Limiter],
    state_dir: pathlib.Path,
    library: pathlib.Path | None,
    state: NodeState,
    reporter: events.Reporter,
) -> Sequence[Limiter]:
    """It ranks below the driver's limit. Without a library, earlier containers may still have files."""
    directory = state_dir.absolute() / "preload"
    if not (library or directory.exists()):
        return means
    place = sum(limiter.level == records.DRIVER for limiter in means)
    return [
        *means[:place],
        preload.Preload(directory, library, lambda: state.usage, reporter.warn),
        *means[place:],
    ]


def _check(plugins: plugin.Plugins) -> None:
    if plugins.failure:
        raise StartError(str(plugins.failure)) from plugins.failure


@contextlib.contextmanager
def _status_port(
    address: addresses.Address, node: str, state: NodeState, not_ready: Callable[[], str | None]
) -> Iterator[None]:
    page = metrics.page(node, lambda: state.latest, state.pods, lambda: state.usage)
    try:
        server = healthz.serve(address, not_ready, {"/usage": lambda: state.usage}, page)
    except OSError as error:
        problem = f"cannot listen on {address}: {error.strerror}; pass another --health-listen"
        raise StartError(problem) from error
    with server:
        try:
            yield
        finally:
            server.shutdown()


def _require_sockets(paths: kubelet.Paths, stopped: threading.Event) -> None:
    deadline = time.monotonic() + _SOCKET_SECONDS
    for name, socket in (("pod-resources", paths.pod_resources), ("device-plugin", paths.registration)):
        fix = f"set --kubelet-dir to the kubelet's root directory, and mount {socket.parent} into the agent"
        try:
            while not socket.is_socket() and not stopped.is_set():
                if time.monotonic() > deadline:
                    raise StartError(f"the kubelet's {name} socket {socket} is missing; {fix}")
                time.sleep(_TICK_SECONDS)
        except OSError as error:
            raise StartError(f"cannot reach {socket}: {error.strerror}; run the agent as root") from error


def _sole_agent(state_dir: pathlib.Path, stopped: threading.Event) -> BinaryIO:
    """Waits for an earlier agent to end. If it ended later, the kubelet would drop this one too."""
    path = state_dir / "agent.lock"
    try:
        return files.wait_for_lock(path, stopped, "agent")
    except OSError as error:
        raise StartError(f"cannot write {path}: {error.strerror}; pass a writable --state-dir") from error
