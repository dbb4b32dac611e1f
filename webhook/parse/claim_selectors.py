"""Keeps a ResourceClaim's choice of cards on the pod, where a second admission finds it without the claim.

Anyone can write this record. It only narrows the cards that its own pod may get.
"""

from collections.abc import Mapping

import msgspec

from gpuslice.api import names, records
from webhook.model import refusals


class Choice(records.Value, frozen=True):
    select: records.Selector = records.Selector()
    linked: bool = False


def encode(by_container: Mapping[str, Choice]) -> str | None:
    made = {name: choice for name, choice in by_container.items() if choice != Choice()}
    return msgspec.json.encode(made, order="sorted").decode() if made else None


def apply(intent: records.Intent, annotations: Mapping[str, str]) -> records.Intent:
    if not (text := annotations.get(names.SELECTORS)):
        return intent
    try:
        choices = msgspec.json.decode(text, type=dict[str, Choice])
    except msgspec.DecodeError:
        raise refusals.of_annotation(
            names.SELECTORS, text, "is written only by gpuslice; remove it"
        ) from None
    replace, chosen = msgspec.structs.replace, choices.keys() & intent.containers.keys()
    narrowed = {
        name: tuple(replace(ask, select=choices[name].select) for ask in intent.containers[name])
        for name in chosen
        if all(ask.select == records.Selector() for ask in intent.containers[name])
    }
    linked = intent.linked or any(choices[name].linked for name in chosen)
    return replace(intent, containers=intent.containers | narrowed, linked=linked)
