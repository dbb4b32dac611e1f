"""Deals with the pods that a kubelet failed because it could not reach the agent, as after a reboot."""

import logging
import re
import urllib.parse

import msgspec

from gpuslice.api import names, objects, records
from gpuslice.k8s import informer, kube
from gpuslice.server import logs

log = logging.getLogger(__name__)

REASON = "AgentUnavailable"
_NO_PLUGIN = re.compile(r"code = (Unavailable|Canceled)|endpoint .* has been stopped")  # it names none
_REPLACE_AND_KEEP = ("ReplicaSet", "ReplicationController")  # other controllers delete or count failed pods


class _Status(objects.PodStatus):
    reason: str = ""
    message: str = ""


class Pod(objects.Pod):
    status: _Status = msgspec.field(default_factory=_Status)

    @property
    def lacked_agent(self) -> bool:
        """The agent's own refusals begin with its name, and explain themselves."""
        status = self.status
        rejected = status.reason in ("UnexpectedAdmissionError", f"OutOf{names.SLOT}")
        extended = {
            name for part in self.spec.all_containers for name in part.resources.limits if "/" in name
        }
        only_ours = bool(extended) and all(names.PREFIX in name for name in extended)
        ours = names.SLOT in status.message or (only_ours and bool(_NO_PLUGIN.search(status.message)))
        return rejected and ours and "gpuslice: " not in status.message

    @property
    def owner(self) -> str:
        """The kind of its controller."""
        return owner.kind if (owner := self.metadata.controller) else ""


class Handler:
    """The first replica to mark a pod explains it. After an error, the watch brings the pod again."""

    def __init__(self, api: kube.Client, scheduler: str = names.SCHEDULER) -> None:
        self._api = api
        failed = {"fieldSelector": f"status.phase=Failed,spec.schedulerName={scheduler}"}
        self.watch = informer.Watch(api, "/api/v1/pods", Pod, self, failed)

    def put(self, pod: Pod, /) -> None:
        if not pod.lacked_agent:
            return
        with kube.ignoring(404, 409, 422):  # it has changed or gone, and the watch will say which
            if names.EXPLAINED not in pod.metadata.annotations:
                self._close_node(pod.spec.node_name)
                self._explain(pod)
            elif pod.owner in _REPLACE_AND_KEEP:  # the watch brings it again with the mark
                self._api.delete_pod(pod.metadata)

    def remove(self, _pod: objects.Object, /) -> None:
        """Nothing is kept of a pod."""

    def _close_node(self, name: str) -> None:
        """Marks its inventory as draining, since its status may show the agent for ten more seconds.

        An agent that runs rewrites its inventory at once, so the mark lasts exactly until the agent is back.
        """
        path = f"/api/v1/nodes/{urllib.parse.quote(name, safe='')}"
        while (node := self._api.find(path, objects.Object)) and (
            inventory := node.record(records.Inventory)
        ):
            if inventory.draining:
                return
            marked = {names.INVENTORY: records.encode(msgspec.structs.replace(inventory, draining=True))}
            with kube.ignoring(404, 409):
                self._api.annotate_unchanged(path, node.metadata, marked)
                log.warning("node %s takes no GPU pod until its agent is back", name)
                return

    def _explain(self, pod: Pod) -> None:
        self._api.annotate_unchanged(kube.pod_path(pod.metadata), pod.metadata, {names.EXPLAINED: "true"})
        message = (
            f"The kubelet of {pod.spec.node_name} failed this pod because the gpuslice agent was not running "
            "there, as happens after a reboot or a crash of the agent. "
        ) + (f"Its {pod.owner} decides whether to replace it." if pod.owner else "Create the pod again.")
        log.warning("%s", message, extra=logs.about(pod))
        self._api.try_event("Pod", pod.metadata, REASON, message, names.EXTENDER)
