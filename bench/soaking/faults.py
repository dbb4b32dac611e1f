"""The soak's faults. Each is done, undone and recovered from in one call, while the load goes on."""

import collections
import contextlib
import functools
import http.client
import random
import signal
import socket
import time
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures

from bench.soaking import checker, load
from bench.support import scale
from deploy.local import cluster, layout, messages
from deploy.local.gpu_node import card_files
from gpuslice.api import names, records
from gpuslice.k8s import kube

OUR_COMPONENTS = ("webhook", "extender", "agent")
BETWEEN_BINDINGS = "extender killed between a gang's Bindings"
BETWEEN_WRITES = "extender killed between an allocation and its Binding"
_LONG_PAUSE_SECONDS = 12  # longer than the API server waits for the webhook, or the agent for the kubelet
_SLOW_AGENT_SECONDS = 3
_POLICIES = f"/api/v1/namespaces/{names.NAMESPACE}/configmaps"
_HEAD = "apiVersion: gpuslice.io/v1\nname: soak\n"
_NO_RULES = _HEAD + "kind: PlacementPolicy"
_EDITS = (
    f"{_NO_RULES}\nstrategy: spread",
    f"{_NO_RULES}\nstrategy: binpack",
    f"{_NO_RULES}\nquota: {{memory: 100Gi}}",
    f"{_NO_RULES}\nrequire: {{models: [H100]}}",
    _HEAD + "kind: CardPolicy\nreserve: 4Gi\nmaxContainers: 2",
)


def _process(component: str, node: str) -> str:
    return f"{component}-{node}" if component in ("agent", "kubelet") and node != layout.NODE else component


class Faults:
    def __init__(
        self,
        local: cluster.Cluster,
        pods: load.Load,
        cards: Mapping[str, card_files.Cards],
        proxy_port: int,
        seed: int,
    ) -> None:
        self.done: collections.Counter[str] = collections.Counter()
        self.spare_our_components = False  # from being killed, while their memory is measured
        self._local = local
        self._load = pods
        self._cards = cards
        self._proxy_port = proxy_port
        self._rng = random.Random(seed)
        self._kinds: dict[str, Callable[[], object]] = {
            "watch cut": lambda: self._tell_proxy("cut"),
            "watch expired": lambda: self._tell_proxy("expire"),
            "bind unanswered": lambda: self._tell_proxy("lose"),
            "pod recreated": self._recreate_pod,
            "node re-added": self._readd_node,
            "card failed": self._fail_card,
            "policy edited": self._edit_policy,
            "pod record corrupt": self._corrupt_pod,
            "node record corrupt": self._corrupt_node,
        }
        self._kinds["API overloaded"] = lambda: self._tell_proxy("throttle")
        self._kinds["connections stalled"] = self._stall_connections
        self._slow_kinds: dict[str, Callable[[], object]] = {
            "node rebooted": self._reboot,
            "kubelet restarted with a slow agent": self.restart_kubelet_with_slow_agent,
            "pod force-deleted with a slow agent": self._force_delete_with_slow_agent,
        }
        self._upcoming: list[str] = []
        local.api.create(_POLICIES, {"metadata": {"name": "soak", "labels": {names.POLICY: "true"}}})
        local.api.delete(
            "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings/gpuslice-records"
        )

    def inject(self) -> None:
        """Takes the next of a shuffled list of 38, so that every kind of fault comes up."""
        if not self._upcoming:
            components = (*OUR_COMPONENTS, "scheduler", "kubelet", "apiserver")
            self._upcoming = [
                *self._kinds,
                *self._kinds,
                *(self._slow_kinds if self._local.real_kubelet else ()),
                *(f"{component} {how}" for component in components for how in ("killed", "paused")),
            ]
            self._upcoming.append(BETWEEN_WRITES)
            self._rng.shuffle(self._upcoming)
        kind = self._upcoming.pop()
        kills_ours = kind in (
            "node rebooted",
            BETWEEN_WRITES,
            *(f"{component} killed" for component in OUR_COMPONENTS),
        )
        if not (self.spare_our_components and kills_ours):
            self.cause(kind)

    def cause(self, kind: str) -> None:
        """Returns once the cluster has recovered, or the next fault would trip over what this one left."""
        kinds = self._kinds | self._slow_kinds | {BETWEEN_BINDINGS: lambda: self._kill_between("sever")}
        kinds[BETWEEN_WRITES] = self._kill_between_writes
        act = kinds.get(kind) or functools.partial(self._interrupt, *kind.split())
        happened = act() is not False
        self._retry(self._local.wait_ready)
        self.done[kind] += happened

    def label(self, node: str) -> None:
        labels = {checker.GROUP: load.REAL if node == layout.NODE else load.STANDIN}
        self._retry(lambda: self._local.api.patch(f"/api/v1/nodes/{node}", {"metadata": {"labels": labels}}))

    def restart_kubelet_with_slow_agent(self, annotations: Mapping[str, str] | None = None) -> None:
        """Under running pods whose init containers had a share, and which have these annotations."""
        kept = self._load.start_lasting(2, annotations)
        self._local.kill("kubelet")
        with self._paused("agent"):
            self._local.start("kubelet")
            time.sleep(_SLOW_AGENT_SECONDS)
        # A pod that the kubelet has refused is ended before a new one has started.
        self._load.remove([*kept, *self._load.start_lasting(1)])

    def _kill_between(self, fault: str) -> bool:
        happened = self._tell_proxy(fault)
        self._local.kill("extender")
        self._tell_proxy("mend")
        self._local.start("extender")
        return happened

    def _kill_between_writes(self) -> bool:
        with futures.ThreadPoolExecutor(1) as pool:
            killing = pool.submit(self._kill_between, "strand")
            while not killing.done():  # the load may be waiting for the real node
                self._load.add_claim_pod()
                time.sleep(0.5)
        return killing.result()

    def _reboot(self) -> None:
        self._local.reboot(while_down=self._load.expect_reboot)

    def _force_delete_with_slow_agent(self) -> None:
        with self._paused("agent"):
            time.sleep(1.5)  # for the kubelet to be waiting for the agent
            for pod in self._load.pods():
                if pod["spec"].get("nodeName") == layout.NODE and pod["status"].get("phase") == "Pending":
                    self._load.delete(pod, force=True)
                    self._load.create(self._load.manifest(pod["metadata"]["name"], load.REAL, self._rng))

    def _stall_connections(self) -> None:
        rules = self._local.api.get(names.WEBHOOK_CONFIGURATIONS[0])["webhooks"]
        url = urllib.parse.urlsplit(rules[0]["clientConfig"]["url"])
        with contextlib.ExitStack() as held:
            for _ in range(40):
                held.enter_context(socket.create_connection((url.hostname, url.port))).sendall(
                    b"\x16\x03\x01"
                )
            self._wait_a_moment()
            self._local.api.create(
                scale.PODS, self._load.manifest("dry", load.REAL, self._rng), {"dryRun": "All"}
            )

    def _interrupt(self, component: str, how: str) -> bool:
        node = self._rng.choice([layout.NODE, self._standin_node()])
        name = _process(component, node)
        if how == "paused":
            with self._paused(name):
                time.sleep(_LONG_PAUSE_SECONDS if self._rng.random() < 0.15 else 0)
            return True
        self._local.kill(name)
        if component == "kubelet":
            # As the node lifecycle controller would. Else the node seems ready before its kubelet is.
            unknown = {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}
            self._retry(lambda: self._local.api.patch(f"/api/v1/nodes/{node}/status", unknown))
        self._wait_a_moment()
        self._local.start(name)
        return True

    @contextlib.contextmanager
    def _paused(self, name: str) -> Iterator[None]:
        self._local.processes.send(name, signal.SIGSTOP)
        try:
            yield
            self._wait_a_moment()
        finally:
            self._local.processes.send(name, signal.SIGCONT)

    def _tell_proxy(self, fault: str) -> bool:
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self._proxy_port, timeout=30)
        ) as proxy:
            proxy.request("POST", f"/fault/{fault}")
            return proxy.getresponse().read() == b"true"

    def _recreate_pod(self) -> bool:
        if not (pods := self._load.pods()):
            return False
        for pod in self._rng.sample(pods, min(len(pods), 5)):
            self._load.delete(pod, force=True)
            group = pod["spec"]["nodeSelector"][checker.GROUP]
            self._load.create(self._load.manifest(pod["metadata"]["name"], group, self._rng))
        return True

    def _readd_node(self) -> None:
        node = self._standin_node()
        # As a collection, since that is no error when an earlier try has landed unanswered.
        named = {"fieldSelector": f"metadata.name={node}"}
        self._retry(lambda: self._local.api.delete("/api/v1/nodes", named))
        self._local.stop(f"kubelet-{node}")
        self._local.start(f"kubelet-{node}")
        self.label(node)

    def _fail_card(self) -> None:
        node = self._rng.choice(list(self._cards))
        cards = [dict(card) for card in self._cards[node]]
        self._rng.choice(cards)["healthy"] = False
        self._retry(lambda: self._local.set_cards(cards, node))
        self._wait_a_moment()
        self._retry(lambda: self._local.set_cards(self._cards[node], node))

    def _edit_policy(self) -> None:
        self._set_policy(self._rng.choice(_EDITS))
        self._wait_a_moment()
        self._set_policy(_NO_RULES)

    def _set_policy(self, text: str) -> None:
        self._retry(lambda: self._local.api.patch(f"{_POLICIES}/soak", {"data": {"policy.yaml": text}}))

    def _corrupt_pod(self) -> bool:
        running = [pod for pod in self._load.pods() if pod["status"].get("phase") == "Running"]
        for pod in self._rng.sample(running, len(running)):
            path = f"{scale.PODS}/{pod['metadata']['name']}"
            try:
                self._local.api.annotate(path, {names.PLACEMENT: '{"v":1,"cont'}, uid=pod["metadata"]["uid"])
            except kube.ApiError as error:
                if error.definite:  # it has just gone; any other failure may have landed
                    continue
            self._wait_a_moment()
            self._load.remove([pod])
            return True
        return False

    def _corrupt_node(self) -> None:
        node = self._rng.choice(list(self._cards))
        corrupt = {names.INVENTORY: '{"v":1,"cards":[{}]}'}
        with self._paused(_process("agent", node)):  # or it would mend the record at once
            self._retry(lambda: self._local.api.annotate(f"/api/v1/nodes/{node}", corrupt))

    def _standin_node(self) -> str:
        return self._rng.choice([node for node in self._cards if node != layout.NODE])

    def _wait_a_moment(self) -> None:
        time.sleep(self._rng.uniform(0.3, 1.5))

    def _retry(self, call: Callable[[], object]) -> None:
        """Tries until the API server answers, and until the agent has mended a corrupt inventory."""
        errors: list[Exception] = []

        def succeeded() -> bool:
            try:
                call()
            except (kube.ApiError, records.RecordError) as error:
                errors.append(error)
                return False
            return True

        try:
            self._local.processes.wait("the cluster to recover", succeeded)
        except messages.ClusterError as error:
            raise error from errors[-1] if errors else None
