"""Adds and removes nodes. A node is a kubelet and, with gpuslice, an agent and its simulated cards."""

import functools
import http
import itertools
from collections.abc import Sequence
from typing import Any

from deploy.local import layout, messages
from deploy.local.artifacts import tools
from deploy.local.components import as_processes, control_plane, kubelets
from deploy.local.gpu_node import card_files, provision
from deploy.local.sandbox import runner
from gpuslice.api import names, records
from gpuslice.k8s import kube


class Nodes:
    def __init__(
        self,
        processes: runner.Runner,
        api: kube.Client,
        installed: as_processes.Components | None,
        gates: Sequence[str] = (),
    ) -> None:
        self._gates = gates
        self._processes = processes
        self._api = api
        self._components = installed
        self._nodes: dict[str, kubelets.Node] = {}
        self._with_own_agent: set[str] = set()
        self._numbers = itertools.count(1)
        self._provisioners: dict[str, provision.Provisioner] = {}

    def add(
        self,
        name: str,
        cards: card_files.Cards,
        runtime: tools.Runtime | None = None,
        *,
        own_agent: bool = True,
        provisioner: provision.Provisioner | None = None,
    ) -> kubelets.Node:
        """A runtime gives the node the real kubelet, not the stand-in. `own_agent` runs outside a pod."""
        if name in self._nodes:
            raise messages.ClusterError(f"there is already a node {name!r}: choose another name")
        # Numbered, because a node's name may be too long for the path of a socket.
        files = self._processes.state.directory / f"node{next(self._numbers)}"
        node = kubelets.Node(name, kubelets.REAL_DIRECTORY if runtime else files / "kubelet", files)
        self._nodes[name] = node
        if provisioner:
            self._provisioners[name] = provisioner
        self._write_cards(node, cards)
        (files / "agent").mkdir()
        if runtime:
            minor = int(self._api.get("/version")["minor"].rstrip("+"))
            kubelets.start_real(
                self._processes, runtime, minor, provisioner.kind if provisioner else None, self._gates
            )
        else:
            kubelets.start_standin(self._processes, node)
        if self._components and own_agent:
            # The agent needs the kubelet's sockets at its start.
            self._wait_for_kubelet(node)
            self._components.start_agent(node)
            self._with_own_agent.add(name)
        return node

    def remove(self, name: str) -> None:
        node = self._node(name)
        if self._components:
            self._processes.stop(node.process("agent"))
        self._processes.stop(node.process("kubelet"))
        del self._nodes[name]
        # Left to the garbage collector, the node's pods would stay for a minute.
        for pod in self._api.get("/api/v1/pods", {"fieldSelector": f"spec.nodeName={name}"})["items"]:
            self._delete("/api/v1/namespaces/{namespace}/pods/{name}".format_map(pod["metadata"]))
        self._delete(f"/api/v1/nodes/{name}")

    def set_cards(self, name: str, cards: card_files.Cards) -> None:
        node = self._node(name)
        self._write_cards(node, cards)

        def is_published() -> bool:
            inventory = self.inventory(name)
            return inventory is not None and card_files.are_published(cards, inventory)

        self._processes.wait(f"the inventory of {name} to show {cards}", is_published)

    def inventory(self, name: str) -> records.Inventory | None:
        text = self._object(name).get("metadata", {}).get("annotations", {}).get(names.INVENTORY)
        return records.decode(records.Inventory, text) if text else None

    def wait_ready(self, *only: str) -> None:
        for node in map(self._node, only or self._nodes):
            self._wait_for_kubelet(node)
            if self._components:
                if node.name in self._with_own_agent:
                    self._components.wait_for(node.process("agent"))
                self._processes.wait(
                    f"{node.name} to have an inventory and {names.SLOT}",
                    functools.partial(self._offers_cards, node.name),
                    node.process("kubelet"),
                )

    def _wait_for_kubelet(self, node: kubelets.Node) -> None:
        self._processes.wait(
            f"{node.name} to be Ready",
            lambda: control_plane.is_ready(self._object(node.name)),
            node.process("kubelet"),
        )

    def _offers_cards(self, name: str) -> bool:
        inventory = self.inventory(name)
        slots = self._object(name).get("status", {}).get("allocatable", {}).get(names.SLOT, "0")
        return (
            inventory is not None
            and not inventory.draining
            and (slots != "0" or not any(card.healthy for card in inventory.cards))
        )

    def _write_cards(self, node: kubelets.Node, cards: card_files.Cards) -> None:
        if node.name in self._provisioners:
            cards = self._provisioners[node.name].set_cards(cards)
        layout.replace_file(node.cards_file, card_files.dump(cards))

    def _object(self, name: str) -> dict[str, Any]:
        return control_plane.find(self._api, f"/api/v1/nodes/{name}")

    def _delete(self, path: str) -> None:
        try:
            self._api.delete(path, {"gracePeriodSeconds": "0"})
        except kube.ApiError as error:
            if error.status != http.HTTPStatus.NOT_FOUND:
                raise

    def _node(self, name: str) -> kubelets.Node:
        if name not in self._nodes:
            raise messages.ClusterError(f"there is no node {name!r}: there are {list(self._nodes)}")
        return self._nodes[name]
