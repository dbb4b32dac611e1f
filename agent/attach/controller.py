"""Gives each running container the cards of its attach pods, and removes those whose attach pod has ended.

An attach pod's finalizer is the only record. It is set before a card is added, and removed after the card is
revoked and closed, so an agent that is killed at any point leaves the next one enough to go on.
"""

import collections
import logging
import threading
from collections.abc import Callable, Collection, Iterable, Sequence

import msgspec

from agent.attach import access, attach_pods, containers
from agent.attach.attach_pods import AttachPod
from agent.model import allocations, cards, devices
from agent.node import events, kubelet, pod_cache
from gpuslice.api import attachments, names, records, usage_reports
from gpuslice.k8s import kube
from gpuslice.server import logs, loops
from gpuslice.text import spelling

log = logging.getLogger(__name__)

FAILED = "AttachFailed"
STILL_OPEN = "CardStillOpen"

_STEP_SECONDS = 1.0  # also the longest that a container is without its card after a reload of systemd
_BURST_SECONDS = 0.01  # so that a burst of changes is one step
_HURRY_SECONDS = 0.05
_HURRIED_STEPS = 40  # after a change of a pod, while the kubelet or a process that was ended catches up

Machine = tuple[containers.Containers, devices.Devices]
_Key = tuple[str, str]  # a pod's UID and a container's name


class Reconciler:
    def __init__(
        self,
        api: kube.Client,
        node_pods: pod_cache.NodePods,
        entries: Callable[[], Sequence[allocations.Entry]],
        reading: Callable[[], cards.Reading],
        usage: Callable[[], usage_reports.Usage],
        reporter: events.Reporter,
        machine: Machine,
    ) -> None:
        self._api = api
        self._pods = node_pods
        self._entries = entries
        self._reading = reading
        self._usage = usage
        self._reporter = reporter
        self._containers, self._devices = machine
        self._cardless: set[str] = set()  # the IDs of the containers that are known to have no attached card
        self._unchecked: set[str] = set()
        self._hurry = False

    def start(self, stopped: threading.Event) -> None:
        hurried = 0

        def step_and_wait() -> None:
            nonlocal hurried
            seen = self._pods.version
            self.step()
            seconds = _HURRY_SECONDS if self._hurry and hurried < _HURRIED_STEPS else _STEP_SECONDS
            hurried = 0 if self._pods.wait(seen, seconds) else hurried + 1

        loops.Loop("attaching cards", step_and_wait, stopped, _BURST_SECONDS).start()

    def step(self) -> None:
        if not self._pods.listed:
            return
        live, self._hurry = self._pods.live(), False
        by_container = collections.defaultdict[_Key, list[AttachPod]](list)
        for attach in attach_pods.among(live):
            by_container[attach.attachment.uid, attach.attachment.container].append(attach)
        for group in by_container.values():
            try:
                with kube.ignoring(404, 409):  # the watch will show the change
                    self._reconcile(group)
            except (kube.ApiError, kubelet.KubeletError) as error:
                log.warning("cannot update an attach pod: %s", error, extra=logs.about(group[0].pod))
        self._remove_orphans(
            live, [key for key, group in by_container.items() if any(attach.pod.in_use for attach in group)]
        )

    def _reconcile(self, group: Sequence[AttachPod]) -> None:
        """`group` has all the attach pods of one container."""
        for attach in group:
            if not attach.pod.in_use:
                self._begin(attach)
        begun = [attach for attach in group if attach.pod.in_use]
        try:
            if begun:
                self._sync(begun)
        except devices.DeviceError as error:
            for attach in begun:
                self._fail(attach, error)

    def _fail(self, attach: AttachPod, error: devices.DeviceError) -> None:
        if self._set_state(
            attach, state="failed", problem=str(error), answers=attach.request or attach.state.answers
        ):
            self._reporter.warn(attach.pod, FAILED, str(error))

    def _begin(self, attach: AttachPod) -> None:
        """Only once the kubelet has admitted the pod, which is when the agent checks that the share fits."""
        metadata = attach.pod.metadata
        if metadata.deletion_timestamp:
            return
        if attach.ended:
            # One that the kubelet refused stays, to show why.
            if attach.target is None or attach.state.state or attach.pod.status.reason == "DeadlineExceeded":
                self._api.delete_pod(metadata)
        elif any(entry.uid == metadata.uid and entry.rightful for entry in self._entries()):
            self._api.set_finalizers(metadata, [*metadata.finalizers, names.IN_USE])
        else:
            self._hurry = True

    def _sync(self, begun: Sequence[AttachPod]) -> None:
        # Recorded first, as a target that is deleted by force leaves no other trace of its container.
        if unrecorded := [attach for attach in begun if attach.container_id != attach.state.container_id]:
            for attach in unrecorded:
                self._set_state(attach)
            return  # the watch brings them back
        for attach in begun:
            uuids = (share.uuid for share in attach.shares)
            self._devices.recall(dict(zip(uuids, attach.state.devices, strict=False)))
        first = begun[0]
        self._cardless.discard(first.container_id)
        container = self._access(first.attachment.uid, first.attachment.container, first.container_id)
        own = attach_pods.own_shares(first.target, [first.attachment.container]) if first.target else ()
        active = [share for attach in begun if not attach.ended for share in attach.shares]
        all_shares = [share for attach in begun for share in attach.shares]
        # The container's own cards are the runtime's business.
        revoked = _uuids(all_shares) - _uuids(own) - _uuids(active)
        fault = container.match(_uuids(active), revoked=revoked, others=self._offered - _uuids(own))
        for attach in begun:
            if attach.ended:
                self._release(attach, container, attachments.summed([*own, *active]))
            elif attach.request:
                # All of the container's attach pods get one answer, so that a refusal takes nothing away.
                self._detach(attach, container.users(container.beyond(all_shares, own)))
            elif fault:
                self._fail(attach, fault)
            elif container.running:
                self._set_state(attach, state="attached", devices=container.paths(attach.shares), problem="")

    def _detach(self, attach: AttachPod, users: Sequence[records.User]) -> None:
        if users and not attach.forced:
            self._set_state(attach, answers=attach.request, users=users)
        else:
            self._api.delete_pod(attach.pod.metadata)

    def _release(self, attach: AttachPod, container: access.Access, kept: Sequence[records.Share]) -> None:
        """The card is revoked by now, unless the container keeps another share of it."""
        metadata, uuids = attach.pod.metadata, container.beyond(attach.shares, kept, sure=attach.forced)
        if not (users := container.users(uuids)):
            self._api.set_finalizers(metadata, [name for name in metadata.finalizers if name != names.IN_USE])
            log.info("the card is closed, and the share is free", extra=logs.about(attach.pod))
            self._api.delete_pod(metadata)
        elif attach.forced:
            container.end_users(uuids)
            self._hurry = True
        else:
            if attach.state.state != "revoked" and attach.target:
                who = spelling.listing([f"{user.name} (PID {user.pid})" for user in users], len(users))
                message = (
                    f"The attachment {metadata.name} has ended, but {who} still has the card open. "
                    "The share stays taken until then; `kubectl gpuslice detach --force` ends that"
                )
                self._reporter.warn(attach.target, STILL_OPEN, message)
            self._set_state(
                attach, state="revoked", users=users, answers=attach.request or attach.state.answers
            )

    def _remove_orphans(self, live: Sequence[pod_cache.Pod], served: Collection[_Key]) -> None:
        """Removes the cards of attach pods that have vanished, as when a finalizer was removed by hand."""
        cardless, unchecked = set(), set()
        for pod in live:
            for name in attach_pods.attachable(pod):
                uid, container_id = pod.metadata.uid, pod.status_of(name).bare_id
                own = _uuids(attach_pods.own_shares(pod, [name]))
                if (uid, name) in served or (name in pod.gpu_containers and not own):
                    continue
                try:
                    if container_id not in self._cardless:
                        self._access(uid, name, container_id).match(
                            set(), revoked=set(), others=self._offered - own
                        )
                    cardless.add(container_id)
                except devices.DeviceError as error:
                    unchecked.add(container_id)
                    if container_id not in self._unchecked:
                        log.warning("cannot check container %s: %s", name, error, extra=logs.about(pod))
        self._cardless, self._unchecked = cardless, unchecked

    @property
    def _offered(self) -> set[str]:
        return {card.uuid for card in self._reading().offered}

    def _access(self, uid: str, name: str, container_id: str) -> access.Access:
        usage = self._usage()
        uses = [use for use in (*usage.containers, *usage.strays) if (use.uid, use.container) == (uid, name)]
        found = self._containers.find(container_id, uid) if container_id else None
        return access.Access(found, self._devices, uses)

    def _set_state(self, attach: AttachPod, **changes: object) -> bool:
        """Whether the state has changed."""
        state = msgspec.structs.replace(attach.state, container_id=attach.container_id, **changes)
        if state != attach.state:
            metadata = attach.pod.metadata
            self._api.annotate(
                kube.pod_path(metadata), {names.ATTACHED: records.encode(state)}, uid=metadata.uid
            )
        if state.state != attach.state.state:
            paths, target = ", ".join(state.devices), attach.attachment.pod
            log.info("%s: %s of pod %s", state.state, paths, target, extra=logs.about(attach.pod))
        return state != attach.state


def _uuids(shares: Iterable[records.Share]) -> set[str]:
    return {share.uuid for share in shares}
