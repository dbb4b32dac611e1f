"""Reads a request that is made for the pod as a whole, and splits it over containers."""

import contextlib
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from gpuslice.api import names
from gpuslice.text import spelling, units
from webhook import dialects
from webhook.dialects import declarations
from webhook.model import pods, refusals
from webhook.parse import (
    annotation_values,
    container_request,
    dialect_reader,
    native_resources,
    original_request,
    requested_amounts,
)

_WEIGHT = re.compile(r"(\d{1,9}(?:\.\d{1,6})?|\.\d{1,6}) *%?", re.ASCII)

_DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"


class Request(NamedTuple):
    annotations: Mapping[str, str]  # all that make up the request
    reading: native_resources.Parsed
    parts: Mapping[str, requested_amounts.Totals]  # by container
    dialect: declarations.Dialect | None = None
    together: bool = False


def read(pod: pods.Pod, spoken: dialects.Enabled, earlier: original_request.Record) -> Request | None:
    """None if the annotations request no GPU."""
    annotations = pod.annotations
    whole = _native(pod, earlier) if names.REQUEST in annotations else None
    found = {dialect.name: dialect for key, dialect in spoken.by_annotation.items() if key in annotations}
    for dialect in found.values():
        other = _foreign(pod, dialect, earlier)
        if whole and other:
            conflict = container_request.two_ways(whole.reading.written, other.reading.written)
            raise refusals.Refusal(f"annotations {conflict}")
        whole = whole or other
    return whole


def cleared(pod: pods.Pod, earlier: original_request.Record) -> Request | None:
    """An empty request if this is a copy whose request was edited to zero, so that its old parts go."""
    if all(pod.annotations.get(key, text).strip() == text for key, text in earlier.annotations.items()):
        return None
    return Request({}, native_resources.Parsed(requested_amounts.Totals(), {}, {}, ()), {})


@contextlib.contextmanager
def _about(name: str, value: str) -> Iterator[None]:
    try:
        yield
    except refusals.Refusal as refusal:
        raise refusals.Refusal(f"annotation {name}: {spelling.quote(value)}: {refusal}") from None


def _native(pod: pods.Pod, earlier: original_request.Record) -> Request | None:
    request = annotation_values.text(pod.annotations, names.REQUEST)
    with _about(names.REQUEST, request):
        reading = annotation_values.request(request)
        if not reading:
            return None
        requested_amounts.to_asks(reading.totals)  # so that the error names the request and not the split
    reading = reading._replace(written={names.REQUEST: request})
    split = annotation_values.text(pod.annotations, names.SPLIT)
    if not split:
        name = _earlier_container(pod, reading.totals, earlier) or _only_container(pod, request)
        return Request(reading.written, reading, {name: reading.totals})
    with _about(names.SPLIT, split):
        parts, together = _split(reading.totals, _weights(pod, split))
    return Request({**reading.written, names.SPLIT: split}, reading, parts, together=together)


def _foreign(
    pod: pods.Pod, dialect: declarations.Dialect, earlier: original_request.Record
) -> Request | None:
    written = {key: text for key in dialect.fields if (text := annotation_values.text(pod.annotations, key))}
    quantities = {}
    for name, text in written.items():
        if dialect.fields[name] is declarations.Role.MEMORY_FRACTION:
            quantities[name] = annotation_values.as_fraction(text)
        else:
            with _about(name, text):
                annotation_values.check_not_milli(text)
            quantities[name] = units.size_as_quantity(text)
    try:
        reading = dialect_reader.read(dialect, quantities)._replace(written=written)
    except refusals.Refusal as refusal:
        raise refusals.Refusal(f"annotation {container_request.explained(refusal, written)}") from None
    if not any(reading.totals) or not pod.spec.containers:
        return None
    key = dialect.container_annotation or ""
    if name := annotation_values.text(pod.annotations, key):
        with _about(key, name):
            _check_exists(pod, name)
        return Request({**written, key: name}, reading, {name: reading.totals}, dialect)
    before = None if key in earlier.annotations else _earlier_container(pod, reading.totals, earlier)
    before = before or _default_container(pod)
    return Request(written, reading, {before or pod.spec.containers[0].name: reading.totals}, dialect)


def _earlier_container(
    pod: pods.Pod, wanted: requested_amounts.Totals, earlier: original_request.Record
) -> str | None:
    """The container that got the request before, as another webhook may since have added more."""
    containers = [member.container for member in pod.members()]
    with_part = {name for name, record in earlier.containers.items() if not record.resources}
    resources = native_resources.resources(wanted)
    found = [container for container in containers if container.name in with_part]
    found = found or [other for other in containers if original_request.has_resources(other, resources)]
    return found[0].name if len(found) == 1 else None


def _default_container(pod: pods.Pod) -> str | None:
    """An injector that runs before gpuslice adds containers. This annotation still names the pod's own."""
    default = pod.annotations.get(_DEFAULT_CONTAINER)
    return default if any(container.name == default for container in pod.spec.containers or ()) else None


def _only_container(pod: pods.Pod, request: str) -> str:
    containers = [container.name for container in pod.spec.containers or ()]
    if default := _default_container(pod):
        return default
    if len(containers) != 1:
        example = ",".join(f"{name}=1" for name in containers) or "main=1"
        problem = f"does not say which of the pod's {len(containers)} containers it is for"
        fix = f"add {names.SPLIT}, such as {spelling.quote(example)}"
        raise refusals.of_annotation(names.REQUEST, request, f"{problem}; {fix}")
    return containers[0]


def _check_exists(pod: pods.Pod, name: str) -> None:
    containers = [member.container.name for member in pod.members()]
    if name not in containers:
        fix = spelling.advice(name, containers)
        raise refusals.Refusal(f"the pod has no container {spelling.quote(name)}; {fix}")


def _weights(pod: pods.Pod, split: str) -> dict[str, int]:
    weights = {}
    for name, text in annotation_values.pairs(split, "model=3,embed=1"):
        _check_exists(pod, name)
        if not (match := _WEIGHT.fullmatch(text)):
            problem = f"the weight {spelling.quote(text)} of container {name!r} is not valid"
            raise refusals.Refusal(f"{problem}; write a number like 3, or 0 for none")
        weights[name] = Fraction(match[1])
    if not any(weights.values()):
        raise refusals.Refusal("no container gets anything; give one a weight above 0")
    scale = math.lcm(*(weight.denominator for weight in weights.values()))
    return {name: int(weight * scale) for name, weight in weights.items() if weight}


def _split(
    whole: requested_amounts.Totals, by_name: Mapping[str, int]
) -> tuple[dict[str, requested_amounts.Totals], bool]:
    """The parts, and whether they must be kept together to stay on the cards that the pod asked for."""
    if len(by_name) == 1:
        return dict.fromkeys(by_name, whole), False
    weights = list(by_name.values())
    amounts = requested_amounts.with_implied_amounts(whole)
    cards, together = _split_cards(whole, weights)
    columns = [requested_amounts.apportion(amount, weights) for amount in amounts[:3]]
    parts = {
        name: requested_amounts.Totals(*row) for name, *row in zip(by_name, *columns, cards, strict=True)
    }
    for name, part in parts.items():
        if not (part.memory_mib or part.memory_percent):
            raise refusals.Refusal(f"container {name!r} would get no memory; raise its weight or the request")
    return parts, together


def _split_cards(whole: requested_amounts.Totals, weights: Sequence[int]) -> tuple[list[int], bool]:
    """Each container gets its own cards if the weights divide them evenly. Otherwise they share."""
    if all(whole.cards * weight % sum(weights) == 0 for weight in weights):
        return requested_amounts.apportion(whole.cards, weights), False
    # The remainders of two containers make up one card. Those of three, such as 67 each, may need more.
    if whole.cards == 1 or (whole == requested_amounts.Totals(cards=whole.cards) and len(weights) == 2):
        return [0] * len(weights), whole.cards == 1
    return [whole.cards] * len(weights), True
