"""A pod's request, its reason for waiting and the state of an attachment, in a few words."""

import collections
import functools

from cli.cluster import fields
from gpuslice.api import attachments, objects, reasons, records
from gpuslice.text import units

RELEASING = "being released"


@functools.lru_cache(maxsize=4096)
def asks(intent_text: str) -> str:
    try:
        intent = records.decode(records.Intent, intent_text)
    except records.RecordError:
        return "an unreadable request"
    counts = collections.Counter(_ask(ask) for asks in intent.containers.values() for ask in asks)
    text = " + ".join(f"{count} x {ask}" if count > 1 else ask for ask, count in counts.items())
    return text + _models(intent.select)


def _ask(ask: records.Ask) -> str:
    if ask.memory_percent == ask.core == 100:
        return f"whole card{_models(ask.select)}"
    memory = units.format_mib(ask.memory_mib) if ask.memory_mib else f"{ask.memory_percent}% memory"
    return memory + (f" and {ask.core}% compute" if ask.core else "") + _models(ask.select)


def _models(selector: records.Selector) -> str:
    return f" on {' or '.join(selector.models)}" if selector.models else ""


def attachable(pod: objects.Object) -> bool:
    return attachments.is_attachable(pod.metadata.annotations, pod.metadata.labels)


def attachment(holder: objects.Pod) -> str:
    state = attachments.state_of(holder).state
    if state == "revoked" or holder.finished or holder.metadata.deletion_timestamp:
        return RELEASING
    return {"attached": "attached", "failed": "failed to attach"}.get(state, "being attached")


def reason(status: fields.PodStatus) -> str:
    for condition in status.conditions:
        if condition.type == "PodScheduled" and condition.status != "True" and condition.message:
            return reasons.tidy(condition.message)
    return "the scheduler has not tried it yet"
