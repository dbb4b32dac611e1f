"""Turns the state of a probe pod into a finding: what works, or else the cause and the value to set."""

import re
from collections.abc import Sequence

import msgspec

from cli.checks import facts, nodes, pods
from cli.checks.node_groups import CONTAINER, PRIORITY_CLASS, Group, NodeKind
from cli.checks.probe_container import CONTROL, Report
from gpuslice.api import names, reasons, records

_CDI_MODES = (records.CDI, records.OPERATOR)
_PULL_ERRORS = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_NO_HANDLER = re.compile(r"no runtime for .* is configured|failed to find runtime handler")  # or CRI-O's
_CLASS_FIX = (
    'Set the Helm value runtimeClassName to a class whose handler these nodes have, or to "". '
    "If only the agent needs the class, as under the GPU Operator, set agent.runtimeClassName instead."
)
_CDI_OFF_FIX = (
    "CDI seems to be switched off. Set enable_cdi = true in containerd's configuration. "
    "If GPU pods run under NVIDIA's runtime, you can set the Helm value agent.handover to envvar instead."
)
_CDI_DIRS_FIX = "Set the Helm value agent.cdiDirs to the runtime's CDI directories (its cdi_spec_dirs)."
_DRIVER_DIR_FIX = "Set the Helm value agent.driverDir to the node's directory that holds lib64/libcuda.so."
_ENVVAR_FIX = (
    "If NVIDIA's runtime is not the nodes' default, set the Helm value runtimeClassName to its class. "
    f"If it ignores {names.VISIBLE_DEVICES}, write a CDI spec into one of agent.cdiDirs with "
    "`nvidia-ctk cdi generate`. If the nodes do not have that runtime, set agent.driverDir."
)
_EXTRA_CARDS_FIX = (
    "Find what adds cards to every container. It may be a CDI spec that is stale or has cards in its "
    "top-level containerEdits, the runtime's base spec, an NRI plugin or another webhook."
)
_PULL_FIX = (
    "Add the chart's imagePullSecrets to the service account `default` of namespace {namespace}, "
    "or use --probe-namespace to choose a namespace that can pull this image."
)


def reason_to_skip(group: Group, known: facts.Facts) -> facts.Finding | None:
    """Why no probe pod can be started for this group, if that is so."""
    kind = group.kind
    if not kind.models:
        causes = [card.reason for node in group.nodes for card in node.inventory.left_out]
        if wrong_mode := [cause for cause in causes if cause.startswith("hand-over mode ")]:
            cause, _, fix = wrong_mode[0].rpartition("; ")  # the agent's reason ends with the fix
            return _fault(kind, f"No pod was started, because every card is left out: {cause}", fix)
        text = f"The node offers no card to probe: {next(iter(causes), 'it has no cards')}"
        return facts.warning(text, "To share its cards, remove that cause.")
    if not kind.handover:
        text = "The agent is from an older release, which cannot be probed."
        return facts.unknown(text, f"If an upgrade is under way, wait for it. If not: {known.reinstall}")
    if not kind.image:
        text = "The agent does not run as a pod, so there is no image for the probe pod."
        return facts.unknown(text, f"Look for the agent with {known.kubectl('get pods -o wide')}.")
    return None


def refused(message: str, known: facts.Facts) -> facts.Finding:
    text = f"The API server refused the probe pod: {message}"
    if re.search(r'RuntimeClass ".*" not found', message):
        return facts.fault(text, _CLASS_FIX)
    if "failed calling webhook" in message:
        return facts.fault(text, "Fix the faults of the check `admission`.")
    if "PriorityClass" in message:
        return facts.unknown(text, f"It needs the chart's PriorityClass {PRIORITY_CLASS}. {known.reinstall}")
    fix = f"Allow the pod in namespace {known.probe_namespace}, or choose another with --probe-namespace."
    return facts.unknown(text, fix)


def ended(group: Group, pod: facts.Object) -> facts.Finding | None:
    """The result of a pod that has finished, or that will get no further."""
    status = pod.get("status", {})
    if not group.attachable and names.INTENT not in pod["metadata"].get("annotations", {}):
        return facts.fault("The webhook did not handle the probe pod.", "Fix the webhook first.")
    if status.get("reason") == "UnexpectedAdmissionError":
        text = f"The kubelet refused the pod: {status.get('message')}"
        return facts.fault(text, "Read the log of the agent on that node.")
    end = _state(pod).get("terminated", {})
    if end.get("exitCode") == 0:
        return _check_report(group, pod, end.get("message", ""))
    if "deletionTimestamp" in pod["metadata"] or (status.get("phase") == "Failed" and status.get("reason")):
        cause = status.get("message") or "it was deleted"
        return facts.unknown(f"The probe pod was stopped before it had a result: {cause}", facts.RETRY)
    if end.get("reason") == "StartError":
        return _not_started(group.kind, end.get("message", ""))
    if end:
        return facts.unknown(f"The probe pod {pods.describe_exit(end)}", facts.FIX_VERSION)
    return None


def obstacle(group: Group, pod: facts.Object, events: Sequence[str]) -> facts.Finding | None:
    """What holds the pod up now, although it may yet pass. `events` are the messages of its warnings."""
    if not pod["spec"].get("nodeName"):
        conditions = pod.get("status", {}).get("conditions", ())
        why = next((item.get("message") for item in conditions if item.get("reason") == "Unschedulable"), "")
        text = f"There is no room for even 1Mi, and the probe evicts no pod: {reasons.tidy(why or '')}"
        fix = "Try again when a card has room. If a policy or quota is the cause, change --probe-namespace."
        return facts.unknown(text, fix) if why else None
    waiting = _state(pod).get("waiting", {})
    reason, message = waiting.get("reason", ""), waiting.get("message", "")
    if reason in _PULL_ERRORS:
        text = f"The node cannot pull the image {group.kind.image}: {message or reason}"
        return facts.unknown(text, _PULL_FIX.format_map(pod["metadata"]))
    if reason == "CreateContainerConfigError":  # the pod's own settings, such as an image that runs as root
        fix = "Build the image from deploy/Dockerfile, and check what else changes pods in that namespace."
        return facts.unknown(f"The container could not be created: {message}", fix)
    if reason in ("CreateContainerError", "RunContainerError"):
        return _not_started(group.kind, message)
    if no_handler := next(filter(_NO_HANDLER.search, events), ""):
        text = f"The node lacks the handler of RuntimeClass {pod['spec'].get('runtimeClassName')}"
        return facts.fault(f"{text}: {no_handler}", _CLASS_FIX)
    return None


def timed_out(pod: facts.Object, events: Sequence[str], seconds: int) -> facts.Finding:
    awaited = "the kubelet" if pod["spec"].get("nodeName") else "the scheduler"
    text = f"The probe gave up waiting for {awaited} after {seconds} s{f': {events[-1]}' if events else '.'}"
    return facts.unknown(text, "Fix the faults above. If there are none, raise --timeout.")


def _state(pod: facts.Object) -> facts.Object:
    """The state of the probe's own container, since an injected sidecar may keep the pod running."""
    statuses = pod.get("status", {}).get("containerStatuses", ())
    return next((status["state"] for status in statuses if status["name"] == CONTAINER), {})


def _fault(kind: NodeKind, text: str, fix: str) -> facts.Finding:
    """If the hand-over mode was forced against the detected one, that is the likeliest cause."""
    return facts.fault(text, nodes.use_auto_mode(kind.detected) if kind.detected else fix)


def _not_started(kind: NodeKind, message: str) -> facts.Finding:
    fix = "Read the container runtime's log on that node."
    if "unresolvable CDI devices" in message:
        # NVIDIA's runtime makes such a name from the variable, which an applied CDI spec sets to void.
        ignored = kind.handover in _CDI_MODES and "management.nvidia.com/gpu=" in message
        fix = _CDI_OFF_FIX if ignored else _CDI_DIRS_FIX
    elif kind.handover == records.GKE:
        fix = f"{_DRIVER_DIR_FIX} {fix}"
    elif kind.handover in _CDI_MODES:
        fix = f"If the node's CDI spec is older than its driver, generate it again. {fix}"
    return _fault(kind, f"The container did not start: {message}", fix)


def _check_report(group: Group, pod: facts.Object, text: str) -> facts.Finding:
    kind = group.kind
    try:
        seen = msgspec.json.decode(text, type=Report)
        if group.attachable:
            return _check_driver_only(kind, seen)
        placement = records.decode(records.Placement, pod["metadata"]["annotations"].get(names.PLACEMENT, ""))
    except (msgspec.DecodeError, records.RecordError) as error:
        return facts.unknown(f"The probe pod's result cannot be read: {error}", facts.FIX_VERSION)
    cards = {(node.name, card.uuid): card for node in group.nodes for card in node.inventory.cards}
    if not (card := cards.get((pod["spec"]["nodeName"], placement.containers[CONTAINER][0].uuid))):
        return facts.unknown("The node's cards changed during the probe.", facts.RETRY)
    return _wrong_cards(kind, card, seen) or _unusable(kind, card, seen) or _passed(kind, card, seen)


def _check_driver_only(kind: NodeKind, seen: Report) -> facts.Finding:
    if opened := [device for device in seen.opened if device != CONTROL]:
        fix = "Upgrade NVIDIA's container toolkit: 1.18.0 and 1.18.1 give such a container every card."
        return facts.fault(f"An attachable container opens {_paths(opened)} although it has no share.", fix)
    if not seen.library and _needs_driver(kind):
        return _fault(kind, "An attachable container has no libcuda.so.", _missing_files_fix(kind, seen))
    return facts.ok(f"An attachable container opens no card{', and has libcuda.so' if seen.library else ''}.")


def _needs_driver(kind: NodeKind) -> bool:
    """Simulated cards need no driver, and on a node with no sign of one the agent falls back to envvar."""
    return not (kind.simulated and kind.handover == records.ENVVAR and not kind.detected)


def _devices(card: records.Card) -> tuple[str, ...]:
    return () if card.minor is None else (CONTROL, f"nvidia{card.minor}")


def _paths(devices: Sequence[str]) -> str:
    return " and ".join(f"/dev/{device}" for device in devices)


def _missing_files_fix(kind: NodeKind, seen: Report) -> str:
    if kind.handover not in _CDI_MODES:
        return _DRIVER_DIR_FIX if kind.handover == records.GKE else _ENVVAR_FIX
    if seen.opened or seen.refused or seen.library:
        return "The node's CDI spec lacks it. Generate the spec again, or restart the GPU Operator's toolkit."
    return _CDI_OFF_FIX


def _wrong_cards(kind: NodeKind, card: records.Card, seen: Report) -> facts.Finding | None:
    given = f"The container was given only {card.uuid}"
    if _devices(card) and (others := [device for device in seen.opened if device not in _devices(card)]):
        return _fault(kind, f"{given}, but it opens {_paths(others)}.", _EXTRA_CARDS_FIX)
    if others := [uuid for uuid in seen.nvml or () if uuid != card.uuid]:
        return _fault(kind, f"{given}, but it finds {', '.join(others)} through NVML.", _EXTRA_CARDS_FIX)
    if seen.cards != card.uuid:
        fix = "Find what else sets that variable, and make it skip GPU pods."
        return facts.fault(f"{given}, but its {names.CARDS_VARIABLE} is {seen.cards!r}.", fix)
    return None


def _unusable(kind: NodeKind, card: records.Card, seen: Report) -> facts.Finding | None:
    unopened = [device for device in _devices(card) if device not in seen.opened]
    if absent := [device for device in unopened if device not in seen.refused]:
        text = f"The container has no {_paths(absent)}{'' if seen.library else ', and no libcuda.so'}."
        return _fault(kind, text, _missing_files_fix(kind, seen))
    if unopened:
        fix = "Run nvidia-smi on the node, and check that users other than root may open that device."
        return _fault(kind, f"The container cannot open /dev/{unopened[0]}: {seen.refused[unopened[0]]}", fix)
    if not seen.library and _needs_driver(kind):
        return _fault(kind, "The container has no libcuda.so.", _missing_files_fix(kind, seen))
    if kind.simulated:
        return None
    fix = "Run nvidia-smi on the node. After a driver upgrade, generate the node's CDI spec again."
    if seen.library_problem:
        return _fault(kind, f"The driver's library does not load: {seen.library_problem}", fix)
    if seen.nvml_problem or seen.nvml == ():
        return _fault(kind, f"NVML does not list {card.uuid}: {seen.nvml_problem or 'it lists no card'}", fix)
    return None


def _passed(kind: NodeKind, card: records.Card, seen: Report) -> facts.Finding:
    checked, unchecked = [f"The container's {names.CARDS_VARIABLE} is {card.uuid}."], []
    if _devices(card):
        checked.append(f"It opens {_paths(_devices(card))} and no other card.")
    else:
        unchecked.append("The device file was not checked, because the card has no minor number.")
    if seen.library:
        checked.append(f"It has {seen.library}{', which does not load' if seen.library_problem else ''}.")
    else:
        unchecked.append("The driver's library was not checked, because the node has none.")
    checked.append("NVML lists only that card." if seen.nvml else "NVML was not asked.")
    if kind.simulated:
        checked.append("The cards are simulated.")
    text = " ".join(checked + unchecked)
    fix = "To check the rest, probe a node that has a real or an imitated driver."
    return facts.warning(text, fix) if unchecked else facts.ok(text)
