"""Starts the agent's parts in order, and runs them until it is told to stop."""

import contextlib
import fcntl
import logging
import pathlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence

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
from agent.handover import injector
from agent.model import cards, limiters
from agent.node import events, kubelet, pod_cache, rpc
from agent.prepare import enforcement
from gpuslice.api import names, records
from gpuslice.k8s import kube
from gpuslice.server import addresses, healthz
from policies.api import policy_set
from policies.cache import policy_informer

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_SOCKET_SECONDS = 5.0  # a kubelet that is just starting opens its sockets by then

# Given a card's rules, which are None until they are known, it makes the means, strongest first.
MakeMeans = Callable[
    [Callable[[records.Card], policy_set.CardRules | None], events.Reporter], Sequence[limiters.Means]
]


class StartError(Exception):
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
    totals_under: policy_informer.Follower | None = None,
    policies: policy_informer.Follower | None = None,
    meter: cards.Meter | None = None,
    make_means: MakeMeans = lambda *_: (),
    namespace: str = names.NAMESPACE,
    own_pod: str | None = None,
    attaching: controller.Machine | None = None,
    handover: injector.Handover | None = None,
) -> None:
    """With `totals_under`, the node advertises its totals under those policies."""
    node_pods = pod_cache.NodePods(api, node)
    reporter = events.Reporter(api, node)
    judge = watchdog.Watchdog(api, reporter, lambda: policies.current if policies else policy_set.PolicySet())
    enforcer = usage_monitor.Enforcer(
        meter, lambda: publisher.current(), node_pods, kubelet.Kubelet(paths), judge
    )

    def rules_for(card: records.Card) -> policy_set.CardRules | None:
        if not (policies and policies.synced.is_set() and publisher.node):
            return None
        return policies.current.rules_for(publisher.node.metadata.labels, card)

    card_levels = enforcement.Levels(make_means(rules_for, reporter), enforcer.watches, warn=reporter.warn)
    operator_plugin = other_plugins.OperatorPlugin(api)
    others = other_plugins.Rivals(
        paths,
        state_dir / "rivals.json",
        lambda: publisher.node,
        node_pods.unfinished,
        operator_plugin=operator_plugin.is_enabled,
    )
    withhold_unfit = handover.withhold if handover else lambda reading: reading
    publisher: inventory.Publisher = inventory.Publisher(
        api,
        node,
        source,
        lambda: not (stopped.is_set() or plugins.not_ready() or operator_plugin.not_ready()),
        lambda reading: card_levels.label(withhold_unfit(others.withhold(reading))),
        attaching is not None,
        handover,
    )
    if not publisher.reading.cards:
        log.warning("this node has no usable card; check nvidia-smi or the --cards file")
    _require_sockets(paths, stopped)
    slots = plugin.Plugin(
        paths,
        lambda: allocate.Admission(
            kubelet.Kubelet(paths), node_pods, publisher.current, allocate.Patience(), card_levels, handover
        ),
    )
    driver = (
        [plugin.Plugin(paths, lambda: injector.DriverOnly(handover), plugin.DRIVER)]
        if attaching and handover
        else []
    )
    plugins: plugin.Plugins = plugin.Plugins([slots, *driver])

    def not_ready() -> str | None:
        return plugins.not_ready() or operator_plugin.not_ready() or publisher.not_ready()

    with contextlib.ExitStack() as stack:
        page = metrics.page(node, lambda: publisher.latest, node_pods, lambda: enforcer.usage)
        stack.enter_context(_status_port(health_address, not_ready, lambda: enforcer.usage, page))
        stack.enter_context(_sole_agent(state_dir, stopped))
        if stopped.is_set():
            return
        publisher.current()  # before registering, which makes the kubelet rewrite its checkpoint
        stack.callback(node_pods.watch.start().stop)
        ended = threading.Event()
        stack.callback(card_levels.stop)
        stack.callback(ended.set)
        enforcer.start(card_levels.means, ended)
        publisher.start(ended)
        capacity_publisher.Advertiser(api, publisher, node_pods, totals_under).start(ended)
        health_events.Alerts(api, lambda: publisher.reading.cards, node_pods.live).start(ended)
        if meter:
            key = f"{namespace}/{own_pod}"
            usage_lease.Reporter(
                api, namespace, node, lambda: enforcer.usage, lambda: node_pods.named(key)
            ).start(ended)
        if attaching:
            entries = kubelet.Kubelet(paths).entries
            controller.Reconciler(
                api, node_pods, entries, publisher.current, lambda: enforcer.usage, reporter, attaching
            ).start(ended)
        stack.callback(publisher.watch.stop)
        stack.callback(operator_plugin.stop)
        stack.callback(plugins.stop)
        # Registering waits for no watch: containers must restart while the API server is away.
        while not stopped.is_set():
            try:
                plugins.keep_registered()
            except rpc.RpcError as error:
                raise StartError(str(error)) from error
            time.sleep(_TICK_SECONDS)
        if publisher.node:
            shutdown.serve_out(
                lambda: publisher.published_draining, node_pods.starting, plugins.keep_registered
            )


@contextlib.contextmanager
def _status_port(
    address: addresses.Address,
    not_ready: Callable[[], str | None],
    usage: Callable[[], object],
    metrics_page: Callable[[], bytes],
) -> Iterator[None]:
    try:
        server = healthz.serve(address, not_ready, {"/usage": usage}, metrics_page)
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


@contextlib.contextmanager
def _sole_agent(state_dir: pathlib.Path, stopped: threading.Event) -> Iterator[None]:
    """Waits for an earlier agent to end, whose leaving would make the kubelet drop this one too."""
    path = state_dir / "agent.lock"
    try:
        state_dir.mkdir(parents=True, exist_ok=True)
        file = path.open("a")
    except OSError as error:
        raise StartError(f"cannot write {path}: {error.strerror}; pass a writable --state-dir") from error

    def locked() -> bool:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    with file:
        if not locked():
            log.warning("another agent holds %s; waiting for it to end", path)
            while not stopped.is_set() and not locked():
                time.sleep(_TICK_SECONDS)
        yield
