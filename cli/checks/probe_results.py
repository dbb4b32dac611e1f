"""What a probe pod proves, or else the cause and the value to set. A verdict does not name its nodes."""

import re
from collections.abc import Sequence

import msgspec

from cli.checks import facts, node_groups, nodes, probe_container
from gpuslice.api import names, reasons, records

_CDI_MODES = (records.CDI, records.OPERATOR)
_UNSERVED = "hand-over mode "
_UNPULLED = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_NO_HANDLER = re.compile(r"no runtime for .* is configured|failed to find runtime handler")  # or CRI-O's
_NO_CLASS = re.compile(r'RuntimeClass ".*" not found')
_CLASS_FIX = (
    "set the chart's runtimeClassName to a class whose handler these nodes have, or to nothing. "
    "If only the agent needs the class, as under the GPU Operator, set agent.runtimeClassName instead"
)
_CDI_OFF_FIX = (
    "CDI seems to be switched off in the container runtime: set enable_cdi = true in containerd's "
    "configuration, or set the chart's agent.handover to envvar where NVIDIA's runtime serves GPU pods"
)
_CDI_DIRS_FIX = (
    "set the chart's agent.cdiDirs to the directories that the container runtime reads "
    "(cdi_spec_dirs in containerd's configuration)"
)
_DRIVER_DIR_FIX = "set the chart's agent.driverDir to the directory on the node that holds lib64/libcuda.so"
_VARIABLE_FIX = (
    "if NVIDIA's runtime is not the nodes' default, set the chart's runtimeClassName to its class. "
    f"If it ignores {names.VISIBLE_DEVICES}, give the node a CDI spec with `nvidia-ctk cdi generate` "
    "in one of agent.cdiDirs. On a node without that runtime, set agent.driverDir"
)


def beforehand(group: node_groups.Group, known: facts.Facts) -> facts.Finding | None:
    """Why no pod is worth starting."""
    kind = group.kind
    if not kind.models:
        left_out = [each.reason for node in group.nodes for each in node.inventory.left_out]
        if unserved := [each for each in left_out if each.startswith(_UNSERVED)]:
            cause, _, fix = unserved[0].rpartition("; ")  # the agent's reason ends with the fix
            return _fault(kind, f"every card is left out: {cause}", fix)
        text = f"no card is on offer, so there is none to probe: {next(iter(left_out), 'it has no cards')}"
        return facts.Finding("warning", text, "to share its cards, remove that cause")
    if not kind.handover:
        text = "its agent is of an older release, which names no hand-over mode and has no probe"
        return facts.Finding("unknown", text, f"let the upgrade finish, or {known.reinstall}")
    if not kind.image:
        text = "its agent is not a pod, so there is no image to probe with"
        return facts.Finding("unknown", text, f"see {known.kubectl('get pods -o wide')}")
    return None


def refused(message: str, known: facts.Facts) -> facts.Finding:
    """The API server did not take the pod."""
    text = f"the pod was refused: {message}"
    if _NO_CLASS.search(message):
        return facts.Finding("FAULT", text, _CLASS_FIX)
    if "failed calling webhook" in message:
        return facts.Finding("FAULT", text, "mend the fault under admission")
    if "PriorityClass" in message:
        cause = f"the chart's PriorityClass {node_groups.PRIORITY_CLASS} keeps it from preempting"
        return facts.Finding("unknown", text, f"{cause}; {known.reinstall}")
    fix = f"lift what refuses it in namespace {known.probe_namespace}, or pass --probe-namespace"
    return facts.Finding("unknown", text, fix)


def ended(group: node_groups.Group, pod: facts.Object) -> facts.Finding | None:
    """The verdict on a pod that will get no further."""
    status = pod.get("status", {})
    if not group.attachable and names.INTENT not in pod["metadata"].get("annotations", {}):
        return facts.Finding("FAULT", "the pod got past the webhook unchanged", "mend the webhook first")
    if status.get("reason") == "UnexpectedAdmissionError":
        text = f"the kubelet refused the pod: {status.get('message')}"
        return facts.Finding("FAULT", text, "see the log of that node's agent")
    end = _state(pod).get("terminated", {})
    if end.get("exitCode") == 0:
        return _reported(group, pod, end.get("message", ""))
    if "deletionTimestamp" in pod["metadata"] or (status.get("phase") == "Failed" and status.get("reason")):
        text = f"the pod was ended before it reported: {status.get('message') or 'it was deleted'}"
        return facts.Finding("unknown", text, "try again")
    if end.get("reason") == "StartError":
        return _not_started(group.kind, end.get("message", ""))
    if end:
        last = end.get("message", "").strip().rpartition("\n")[2] or end.get("reason")
        text = f"the pod exited with {end['exitCode']} and no report: {last}"
        return facts.Finding("unknown", text, "use the same release for this command and the agent")
    return None


def obstacle(group: node_groups.Group, pod: facts.Object, events: Sequence[str]) -> facts.Finding | None:
    """What holds the pod up now, and may yet pass. `events` are the messages of its warnings."""
    if not pod["spec"].get("nodeName"):
        conditions = pod.get("status", {}).get("conditions", ())
        said = next((each.get("message") for each in conditions if each.get("reason") == "Unschedulable"), "")
        fix = "try again when a card has room; if a policy or quota is the cause, pass --probe-namespace"
        text = f"no room for the smallest share, and the probe preempts nothing: {reasons.tidy(said or '')}"
        return facts.Finding("unknown", text, fix) if said else None
    waiting = _state(pod).get("waiting", {})
    reason, message = waiting.get("reason", ""), waiting.get("message", "")
    if reason in _UNPULLED:
        fix = (
            f"give the service account default of namespace {pod['metadata']['namespace']} a copy of the "
            "chart's imagePullSecrets, or pass a --probe-namespace that can pull the chart's image.repository"
        )
        return facts.Finding("unknown", f"cannot pull {group.kind.image}: {message or reason}", fix)
    if reason == "CreateContainerConfigError":  # the pod's own settings, such as an image that runs as root
        fix = "build the image from deploy/Dockerfile, and see what else changes pods in that namespace"
        return facts.Finding("unknown", f"the container was not made: {message}", fix)
    if reason in ("CreateContainerError", "RunContainerError"):
        return _not_started(group.kind, message)
    if no_handler := next(filter(_NO_HANDLER.search, events), ""):
        text = f"the node lacks the handler of RuntimeClass {pod['spec'].get('runtimeClassName')}"
        return facts.Finding("FAULT", f"{text}: {no_handler}", _CLASS_FIX)
    return None


def timed_out(pod: facts.Object, events: Sequence[str], seconds: int) -> facts.Finding:
    awaited = "the kubelet" if pod["spec"].get("nodeName") else "the scheduler"
    text = f"gave up waiting for {awaited} after {seconds} s{f': {events[-1]}' if events else ''}"
    return facts.Finding("unknown", text, "mend any fault above, or raise --timeout")


def _state(pod: facts.Object) -> facts.Object:
    """Of our container, as an injected sidecar may keep the pod running."""
    statuses = pod.get("status", {}).get("containerStatuses", ())
    return next((each["state"] for each in statuses if each["name"] == node_groups.CONTAINER), {})


def _fault(kind: node_groups.Kind, text: str, fix: str) -> facts.Finding:
    """A mode that was forced against what the agent found is the likeliest cause of any."""
    return facts.Finding("FAULT", text, nodes.back_to_auto(kind.detected) if kind.detected else fix)


def _not_started(kind: node_groups.Kind, message: str) -> facts.Finding:
    fix = "see the container runtime's log on that node"
    if "unresolvable CDI devices" in message:
        # NVIDIA's runtime makes such a name of the variable, which a spec that was applied sets to void.
        ignored = kind.handover in _CDI_MODES and "management.nvidia.com/gpu=" in message
        fix = _CDI_OFF_FIX if ignored else _CDI_DIRS_FIX
    elif kind.handover == records.GKE:
        fix = f"{_DRIVER_DIR_FIX}; else {fix}"
    elif kind.handover in _CDI_MODES:
        fix = f"if the node's CDI spec is older than its driver, generate it again; else {fix}"
    return _fault(kind, f"the container did not start: {message}", fix)


def _reported(group: node_groups.Group, pod: facts.Object, report: str) -> facts.Finding:
    try:
        seen = msgspec.json.decode(report, type=probe_container.Seen)
        if group.attachable:
            return _driver_alone(group.kind, seen)
        placement = records.decode(records.Placement, pod["metadata"]["annotations"].get(names.PLACEMENT, ""))
    except (msgspec.DecodeError, records.RecordError) as error:
        fix = "use the same release for this command and the agent"
        return facts.Finding("unknown", f"cannot read the pod's result: {error}", fix)
    granted = (pod["spec"]["nodeName"], placement.containers[node_groups.CONTAINER][0].uuid)
    cards = (
        card for node in group.nodes for card in node.inventory.cards if (node.name, card.uuid) == granted
    )
    if not (card := next(cards, None)):
        return facts.Finding("unknown", "the node's cards changed meanwhile", "try again")
    kind = group.kind
    return _wrong_cards(kind, card, seen) or _unusable(kind, card, seen) or _proved(kind, card, seen)


def _driver_alone(kind: node_groups.Kind, seen: probe_container.Seen) -> facts.Finding:
    if opened := [each for each in seen.opened if each != probe_container.CONTROL]:
        fix = "NVIDIA's container toolkit 1.18.0 and 1.18.1 give such a container every card; upgrade it"
        return facts.Finding("FAULT", f"an attachable container with no share opens {_paths(opened)}", fix)
    if not seen.library and not _is_driverless(kind):
        return _fault(kind, "an attachable container has no libcuda.so", _not_served_fix(kind, seen))
    library = ", and has libcuda.so" if seen.library else ""
    return facts.Finding("ok", f"an attachable container opens no card{library}")


def _is_driverless(kind: node_groups.Kind) -> bool:
    """Simulated cards need no driver, and a node without any sign of one falls to envvar."""
    return kind.simulated and kind.handover == records.ENVVAR and not kind.detected


def _own(card: records.Card) -> tuple[str, ...]:
    return () if card.minor is None else (probe_container.CONTROL, f"nvidia{card.minor}")


def _paths(devices: Sequence[str]) -> str:
    return " and ".join(f"/dev/{each}" for each in devices)


def _not_served_fix(kind: node_groups.Kind, seen: probe_container.Seen) -> str:
    if kind.handover not in _CDI_MODES:
        return _DRIVER_DIR_FIX if kind.handover == records.GKE else _VARIABLE_FIX
    if seen.opened or seen.refused or seen.library:
        return "the node's CDI spec lacks it: generate the spec again, or restart the GPU Operator's toolkit"
    return _CDI_OFF_FIX


def _wrong_cards(
    kind: node_groups.Kind, card: records.Card, seen: probe_container.Seen
) -> facts.Finding | None:
    others = [each for each in seen.opened if _own(card) and each not in _own(card)]
    listed = [each for each in seen.nvml or () if each != card.uuid]
    if others or listed:
        found = f"opens {_paths(others)}" if others else f"finds {', '.join(listed)} through NVML"
        fix = (
            "find what adds cards to every container: a CDI spec that is stale or has cards among its "
            "top-level containerEdits, the runtime's base spec, an NRI plugin or another webhook"
        )
        return _fault(kind, f"the container was given {card.uuid}, and {found}, which is not its own", fix)
    if seen.cards != card.uuid:
        text = f"the container was given {card.uuid}, and {names.CARDS_VARIABLE} is {seen.cards!r}"
        return facts.Finding("FAULT", text, "keep whatever else sets that variable away from GPU pods")
    return None


def _unusable(kind: node_groups.Kind, card: records.Card, seen: probe_container.Seen) -> facts.Finding | None:
    shut = [each for each in _own(card) if each not in seen.opened]
    if absent := [each for each in shut if each not in seen.refused]:
        text = f"the container has no {_paths(absent)}{'' if seen.library else ', and no libcuda.so'}"
        return _fault(kind, text, _not_served_fix(kind, seen))
    if shut:
        fix = "check nvidia-smi on the node, and that users other than root may open the device there"
        return _fault(kind, f"the container cannot open /dev/{shut[0]}: {seen.refused[shut[0]]}", fix)
    if not seen.library and not _is_driverless(kind):
        return _fault(kind, "the container has no libcuda.so", _not_served_fix(kind, seen))
    if kind.simulated:
        return None
    fix = "check nvidia-smi on the node; after a driver upgrade, generate any CDI spec again"
    if seen.library_problem:
        return _fault(kind, f"the driver's library does not load: {seen.library_problem}", fix)
    if seen.nvml_problem or seen.nvml == ():
        return _fault(kind, f"NVML does not list {card.uuid}: {seen.nvml_problem or 'it lists no card'}", fix)
    return None


def _proved(kind: node_groups.Kind, card: records.Card, seen: probe_container.Seen) -> facts.Finding:
    proved, unproved = [f"{names.CARDS_VARIABLE} is {card.uuid}"], []
    if _own(card):
        proved.append(f"it opens {_paths(_own(card))} and no other card")
    else:
        unproved.append("its device, as the card has no minor number")
    if seen.library:
        proved.append(f"it has {seen.library}{', which does not load' if seen.library_problem else ''}")
    else:
        unproved.append("the driver's library, as it has none")
    proved.append("NVML lists that card alone" if seen.nvml else "NVML was not asked")
    text = f"{'; '.join(proved)}{'. The cards are simulated' if kind.simulated else ''}"
    if unproved:
        fix = "the rest can be proved only on a node that has a driver, or imitates one"
        return facts.Finding("warning", f"{text}. Not proved: {'; '.join(unproved)}", fix)
    return facts.Finding("ok", text)
