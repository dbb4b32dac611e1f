"""A pod's request and its reason for waiting, in a few words."""

import collections
import functools

from cli.viewing import fields
from gpuslice import reasons, records, units


@functools.lru_cache(maxsize=4096)
def asks(intent_text: str) -> str:
    try:
        intent = records.decode(records.Intent, intent_text)
    except records.RecordError:
        return "an unreadable request"
    counts = collections.Counter(_ask(ask) for each in intent.containers.values() for ask in each)
    text = " + ".join(f"{count} x {ask}" if count > 1 else ask for ask, count in counts.items())
    return text + _models(intent.select)


def _ask(ask: records.Ask) -> str:
    if ask.memory_percent == ask.core == 100:
        return f"whole card{_models(ask.select)}"
    memory = units.format_mib(ask.memory_mib) if ask.memory_mib else f"{ask.memory_percent}% memory"
    return memory + (f" and {ask.core}% compute" if ask.core else "") + _models(ask.select)


def _models(selector: records.Selector) -> str:
    return f" on {' or '.join(selector.models)}" if selector.models else ""


def reason(pod: fields.Pod) -> str:
    for condition in pod.status.conditions:
        if condition.type == "PodScheduled" and condition.status != "True" and condition.message:
            return reasons.tidy(condition.message)
    return "the scheduler has not tried it yet"
