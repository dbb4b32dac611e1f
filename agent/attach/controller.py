"""Makes each container match its holders.

The holder's finalizer is the only record. It is set before anything is granted, and removed after all is
revoked and closed, so an agent that is killed at any point leaves the next one enough to go on.
"""

import collections
import logging
import threading
from collections.abc import Callable, Collection, Iterable, Sequence

import msgspec

from agent.attach import access, attach_pods, containers
from agent.model import allocations, cards, devices
from agent.node import events, kubelet, pod_cache
from gpuslice.api import attachments, names, records, usage_reports
from gpuslice.k8s import kube
from gpuslice.server import logs
from gpuslice.text import spelling

log = logging.getLogger(__name__)

FAILED = "AttachFailed"
STILL_OPEN = "CardStillOpen"

_STEP_SECONDS = 1.0  # also the longest that a container is without its card after a reload of systemd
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
        self._bare: set[str] = set()  # the IDs of the containers that are known to have no attached card
        self._unchecked: set[str] = set()
        self._impatient = False

    def start(self, stopped: threading.Event) -> None:
        def run() -> None:
            hurried = 0
            while not stopped.is_set():
                seen = self._pods.version
                try:
                    self.step()
                except Exception:
                    log.exception("attaching failed")
                seconds = _HURRY_SECONDS if self._impatient and hurried < _HURRIED_STEPS else _STEP_SECONDS
                hurried = 0 if self._pods.wait(seen, seconds) else hurried + 1
                stopped.wait(_HURRY_SECONDS / 5)  # so that a burst of changes is one step

        threading.Thread(target=run, name="attach", daemon=True).start()

    def step(self) -> None:
        if not self._pods.listed:
            return
        live, self._impatient = self._pods.live(), False
        by_container = collections.defaultdict[_Key, list[attach_pods.Holder]](list)
        for holder in attach_pods.among(live):
            by_container[holder.attachment.uid, holder.attachment.container].append(holder)
        for its in by_container.values():
            try:
                self._serve(its)
            except (kube.ApiError, kubelet.KubeletError) as error:
                if getattr(error, "status", 0) not in (404, 409):  # else the watch is about to bring news
                    log.warning("cannot go on with a holder: %s", error, extra=logs.about(its[0].pod))
        self._sweep(live, [key for key, its in by_container.items() if any(each.pod.in_use for each in its)])

    def _serve(self, its: Sequence[attach_pods.Holder]) -> None:
        """These are all the holders of one container."""
        for holder in its:
            if not holder.pod.in_use:
                self._begin(holder)
        held = [each for each in its if each.pod.in_use]
        try:
            if held:
                self._keep_up(held)
        except devices.DeviceError as error:
            for holder in held:
                self._fail(holder, error)

    def _fail(self, holder: attach_pods.Holder, error: devices.DeviceError) -> None:
        if self._tell(
            holder, state="failed", problem=str(error), answers=holder.request or holder.state.answers
        ):
            self._reporter.warn(holder.pod, FAILED, str(error))

    def _begin(self, holder: attach_pods.Holder) -> None:
        """Only once the kubelet has admitted the holder, which is when the agent checks the card's room."""
        metadata = holder.pod.metadata
        if metadata.deletion_timestamp:
            return
        if holder.ended:
            # One that the kubelet refused stays, to show why.
            if holder.target is None or holder.state.state or holder.pod.status.reason == "DeadlineExceeded":
                self._api.delete_pod(metadata)
        elif any(each.uid == metadata.uid and each.rightful for each in self._entries()):
            self._api.set_finalizers(metadata, [*metadata.finalizers, names.IN_USE])
        else:
            self._impatient = True

    def _keep_up(self, held: Sequence[attach_pods.Holder]) -> None:
        # Noted before the grant: a target that is deleted by force leaves no other trace of its container.
        if unnoted := [each for each in held if each.container_id != each.state.container_id]:
            for holder in unnoted:
                self._tell(holder)
            return  # the watch brings them back
        self._devices.recall(
            {
                share.uuid: path
                for each in held
                for share, path in zip(each.shares, each.state.devices, strict=False)
            }
        )
        first = held[0]
        self._bare.discard(first.container_id)
        container = self._access(first.attachment.uid, first.attachment.container, first.container_id)
        own = attach_pods.own_shares(first.target, [first.attachment.container]) if first.target else ()
        active = [share for each in held if not each.ended for share in each.shares]
        every = [share for each in held for share in each.shares]
        # The container's own cards are the runtime's business.
        revoked = _uuids(every) - _uuids(own) - _uuids(active)
        fault = container.match(_uuids(active), revoked=revoked, others=self._offered - _uuids(own))
        for holder in held:
            if holder.ended:
                self._let_go(holder, container, attachments.summed([*own, *active]))
            elif holder.request:
                # All of the container's holders get one answer, so that a refusal takes nothing away.
                self._detach(holder, container.users(container.beyond(every, own)))
            elif fault:
                self._fail(holder, fault)
            elif container.running:
                self._tell(holder, state="attached", devices=container.paths(holder.shares), problem="")

    def _detach(self, holder: attach_pods.Holder, users: Sequence[records.User]) -> None:
        if users and not holder.forced:
            self._tell(holder, answers=holder.request, users=users)
        else:
            self._api.delete_pod(holder.pod.metadata)

    def _let_go(
        self, holder: attach_pods.Holder, container: access.Access, kept: Sequence[records.Share]
    ) -> None:
        """The card is revoked by now, unless the container keeps another share of it."""
        metadata, uuids = holder.pod.metadata, container.beyond(holder.shares, kept, sure=holder.forced)
        if not (users := container.users(uuids)):
            self._api.set_finalizers(metadata, [each for each in metadata.finalizers if each != names.IN_USE])
            log.info("the card is closed, and the share is free", extra=logs.about(holder.pod))
            self._api.delete_pod(metadata)
        elif holder.forced:
            container.end_users(uuids)
            self._impatient = True
        else:
            if holder.state.state != "revoked" and holder.target:
                who = spelling.listing([f"{each.name} (PID {each.pid})" for each in users], len(users))
                message = (
                    f"The attachment {metadata.name} has ended, but {who} still has the card open. "
                    "The share stays taken until then; `kubectl gpuslice detach --force` ends that"
                )
                self._reporter.warn(holder.target, STILL_OPEN, message)
            self._tell(holder, state="revoked", users=users, answers=holder.request or holder.state.answers)

    def _sweep(self, live: Sequence[pod_cache.Pod], served: Collection[_Key]) -> None:
        """Takes back what a container has from a holder that vanished, as when its finalizer was removed."""
        bare, unchecked = set(), set()
        for pod in live:
            for name in attach_pods.attachable(pod):
                uid, container_id = pod.metadata.uid, pod.status_of(name).bare_id
                own = _uuids(attach_pods.own_shares(pod, [name]))
                if (uid, name) in served or (name in pod.gpu_containers and not own):
                    continue
                try:
                    if container_id not in self._bare:
                        self._access(uid, name, container_id).match(
                            set(), revoked=set(), others=self._offered - own
                        )
                    bare.add(container_id)
                except devices.DeviceError as error:
                    unchecked.add(container_id)
                    if container_id not in self._unchecked:
                        log.warning("cannot check container %s: %s", name, error, extra=logs.about(pod))
        self._bare, self._unchecked = bare, unchecked

    @property
    def _offered(self) -> set[str]:
        return {card.uuid for card in self._reading().offered}

    def _access(self, uid: str, name: str, container_id: str) -> access.Access:
        usage = self._usage()
        uses = [
            each for each in (*usage.containers, *usage.strays) if (each.uid, each.container) == (uid, name)
        ]
        found = self._containers.find(container_id, uid) if container_id else None
        return access.Access(found, self._devices, uses)

    def _tell(self, holder: attach_pods.Holder, **news: object) -> bool:
        """Whether it was news."""
        state = msgspec.structs.replace(holder.state, container_id=holder.container_id, **news)
        if state != holder.state:
            metadata = holder.pod.metadata
            self._api.annotate(
                kube.pod_path(metadata), {names.ATTACHED: records.encode(state)}, uid=metadata.uid
            )
        if state.state != holder.state.state:
            log.info(
                "%s: %s of pod %s",
                state.state,
                ", ".join(state.devices),
                holder.attachment.pod,
                extra=logs.about(holder.pod),
            )
        return state != holder.state


def _uuids(shares: Iterable[records.Share]) -> set[str]:
    return {share.uuid for share in shares}
