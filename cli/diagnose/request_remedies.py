"""Remedies that change what the pod's containers ask of cards."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from cli.diagnose import cases, changes, node_filters
from gpuslice.api import names, objects, records
from gpuslice.text import spelling, units
from webhook import public as webhook

Wanted = Mapping[str, webhook.Amounts]

_EITHER = {"over_quota", "queue_limit", "unplaceable", "no_combination"}
_CURED_BY_LESS = {"memory": {"too_large", "over_limit", "no_memory", *_EITHER}, "core": {"no_core", *_EITHER}}
_KIND = "ask: "
_LEAST = {"memory_mib": 256, "memory_percent": 2, "core": 0}  # of each card; less is of no use
_FINEST = 1000  # steps in which several containers shrink together


def remedies(case: cases.Case, obstacle: node_filters.Obstacle) -> Iterator[changes.Remedy]:
    if obstacle.code == node_filters.RESOURCE:
        yield from _through_gpuslice(case, obstacle.subject)
    wanted = _wanted(case)
    for what, codes in _CURED_BY_LESS.items():
        if obstacle.code in codes and obstacle.subject in ("", "cards", what):
            yield from _less(case, wanted, what)
    if obstacle.code in ("too_large", "no_memory", "no_core", "too_few_cards"):
        yield from _other_count(case, wanted)


def combined(before: cases.Case, steps: Sequence[changes.Remedy]) -> list[changes.Change]:
    """The changes of a plan, with all edits of the request as one."""
    edits = [step for step in steps if step.kind.startswith(_KIND)]
    if len(edits) < 2 or not edits[-1].after:
        return [step.change for step in steps]
    first = _wanted(before)
    edit = {name: amounts for name, amounts in _wanted(edits[-1].after).items() if amounts != first.get(name)}
    return [_remedy("", 0, before, edit).change, *(step.change for step in steps if step not in edits)]


def _less(case: cases.Case, wanted: Wanted, what: str) -> Iterator[changes.Remedy]:
    """Of one container if that is enough. Else of all in proportion, and then each takes back what it can."""
    fields = {
        name: "core" if what == "core" else "memory_mib" if amounts.memory_mib else "memory_percent"
        for name, amounts in wanted.items()
    }
    now: dict[str, int] = {name: getattr(wanted[name], field) for name, field in fields.items()}
    least = {
        name: min(_LEAST[field] * len(case.intent.containers[name]), now[name])
        for name, field in fields.items()
    }

    def edit(amounts: Mapping[str, int]) -> Wanted:
        return {
            name: wanted[name]._replace(**{fields[name]: n}) for name, n in amounts.items() if n != now[name]
        }

    def most(name: str, others: Mapping[str, int]) -> dict[str, int] | None:
        def at(amount: int) -> cases.Case | None:
            return _asking(case, edit({**others, name: amount}))

        amount = changes.nearest(now[name] + 1, least[name], at, _CURED_BY_LESS[what])
        return None if amount is None else {**others, name: amount}

    def scaled(part: int) -> dict[str, int]:
        return {name: max(amount * part // _FINEST, least[name]) for name, amount in now.items()}

    found = [amounts for name in now if now[name] and (amounts := most(name, now))]
    if len(now) > 1:
        part = changes.nearest(_FINEST, 0, lambda n: _asking(case, edit(scaled(n))), _CURED_BY_LESS[what])
        if part is not None:
            found.append(
                functools.reduce(lambda so_far, name: most(name, so_far) or so_far, now, scaled(part))
            )
    options = [
        _remedy(f"less {what}", changes.cost_of_cuts([amounts[name] / now[name] for name in cut]), case, cut)
        for amounts in found
        if (cut := edit(amounts))
    ]
    yield from sorted(options, key=lambda option: option.cost)[:1]


def _other_count(case: cases.Case, wanted: Wanted) -> Iterator[changes.Remedy]:
    """The same totals on more cards, or fewer cards with the same on each. Programs may not run that way."""
    inventory = case.inventory
    for name, amounts in wanted.items():
        now = len(case.intent.containers[name])
        counts = range(1, len(inventory.cards) + 1) if inventory else range(0)
        for count in sorted(set(counts) - {now}, key=lambda count: abs(count - now)):
            fewer = webhook.Amounts._make([*(amount * count // now for amount in amounts[:3]), count])
            edit = {name: fewer if count < now else amounts._replace(cards=count)}
            if (after := _asking(case, edit)) and after.obstacle is None:
                yield _remedy("cards", 0.9, case, edit)
                return


def _through_gpuslice(case: cases.Case, resource: str) -> Iterator[changes.Remedy]:
    """The pod waits for NVIDIA's plugin, and this node's cards are ours."""
    if webhook.is_nvidia_resource(resource) and "mig-" not in resource and case.inventory:
        counts = {
            container.name: container.resources.limits.get(resource)
            for container in case.pod.spec.all_containers
        }
        edit = {name: webhook.Amounts(cards=int(units.parse_quantity(n))) for name, n in counts.items() if n}
        if case.inventory.cards and _asking(case, edit):
            yield _remedy("gpuslice", 0.2, case, edit)


def _wanted(case: cases.Case) -> dict[str, webhook.Amounts]:
    """Admission has left each container's request in gpuslice's own resources."""
    asking = [
        container for container in case.pod.spec.all_containers if container.name in case.intent.containers
    ]
    return {container.name: amounts for container in asking if (amounts := webhook.amounts_of(container))}


def _is_request(resource: str) -> bool:
    return resource in webhook.RESOURCES or webhook.is_nvidia_resource(resource)


def _asking(case: cases.Case, edit: Wanted) -> cases.Case | None:
    """As admission would read these totals. None if it would refuse them."""
    asks = dict(case.intent.containers)
    try:
        for name, wanted in edit.items():
            select = asks[name][0].select if name in asks else records.Selector()
            asks[name] = tuple(
                msgspec.structs.replace(ask, select=select) for ask in webhook.per_card(wanted)
            )
    except (webhook.Refusal, ValueError):
        return None

    def edited(container: objects.Container) -> objects.Container:
        if container.name not in edit:
            return container
        ours = webhook.to_resources(edit[container.name]) | {names.SLOT: "1"}
        limits, requests = (
            {name: text for name, text in side.items() if not _is_request(name)} | ours
            for side in (container.resources.limits, container.resources.requests)
        )
        return msgspec.structs.replace(
            container,
            resources=msgspec.structs.replace(container.resources, limits=limits, requests=requests),
        )

    spec = case.pod.spec
    return case.with_intent(msgspec.structs.replace(case.intent, containers=asks)).with_spec(
        containers=[*map(edited, spec.containers)], init_containers=[*map(edited, spec.init_containers)]
    )


def _in_claim(case: cases.Case, container: str, amounts: webhook.Amounts) -> str:
    """A claim has no percent of memory, so that is given for the node's smallest card."""
    asks = webhook.per_card(amounts)
    sizes = [card.memory_mib for card in case.inventory.cards] if case.inventory else []
    mib = asks[0].memory_mib or min(sizes, default=0) * (asks[0].memory_percent % 100) // 100
    fields = [
        f"count: {len(asks)}",
        *[f"memory: {units.format_mib(mib)}"] * bool(mib),
        f"core: {asks[0].core}",
    ]
    return f"give container {spelling.quote(container)} a claim with {', '.join(fields)}"


def _remedy(kind: str, cost: float, case: cases.Case, edit: Wanted) -> changes.Remedy:
    claimed = {its.name for its in case.pod.spec.all_containers if its.resources.claims}
    if case.pod.spec.has_our_claims and not claimed.isdisjoint(edit):
        text = "; ".join(_in_claim(case, name, amounts) for name, amounts in edit.items())
        return changes.Remedy(_KIND + kind, cost, changes.Change(text), _asking(case, edit))
    earlier = webhook.original_request_of(case.pod)
    # A request for the pod as a whole gives way to one on each container.
    written = {**_wanted(case), **edit} if earlier.annotations else edit
    patch: dict[str, Any] = {"spec": {}}
    steps = [f"remove the annotation {key}" for key in earlier.annotations]
    if earlier.annotations:
        patch["metadata"] = {"annotations": dict.fromkeys(earlier.annotations)}
    # An alias stands for a model, which gpuslice's own resources do not.
    models = {ask.select.models for asks in case.intent.containers.values() for ask in asks}
    if len(models) == 1 and (listed := ",".join(models.pop())) and not case.intent.select.models:
        patch.setdefault("metadata", {"annotations": {}})["annotations"][names.MODELS] = listed
        steps.append(f"set the annotation {names.MODELS}: {listed}")
    for container in case.pod.spec.all_containers:
        if container.name not in written:
            continue
        new = webhook.to_resources(written[container.name])
        if case.policy.defaults.core:
            new.setdefault(names.CORE, "0")  # which keeps the default away
        entry = earlier.containers.get(container.name)
        old = (entry and entry.resources) or {
            k: v for k, v in container.resources.limits.items() if _is_request(k)
        }
        gone = dict.fromkeys((*webhook.RESOURCES, *old))
        group = "containers" if container in case.pod.spec.containers else "initContainers"
        patch["spec"].setdefault(group, []).append(
            {"name": container.name, "resources": {"limits": gone | new, "requests": gone}}
        )
        said = {
            name: text for name, text in new.items() if not webhook.same_quantity(text, old.get(name))
        } or new
        replaced = [] if earlier.annotations else sorted(old.keys() - new.keys())
        steps.append(
            f"give container {spelling.quote(container.name)} the limit{'s' * (len(said) > 1)} "
            + ", ".join(f"{name}: {text}" for name, text in said.items())
            + (f" in place of {', '.join(replaced)}" if replaced else "")
        )
    return changes.Remedy(_KIND + kind, cost, changes.Change("; ".join(steps), patch), _asking(case, edit))
