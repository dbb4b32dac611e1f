"""Reads the annotations by which a pod chooses among cards, and folds them into its intent."""

import functools
import re
import typing
from collections.abc import Callable, Mapping, Sequence

from gpuslice.api import frameworks, names, records, selection
from gpuslice.text import spelling
from webhook import dialects
from webhook.dialects import declarations
from webhook.model import refusals

Word = typing.TypeVar("Word", bound=str)
T = typing.TypeVar("T")
Keys = Mapping[str, Sequence[str]]

_CHOICES = (names.MODELS, names.EXCLUDE_MODELS, names.UUIDS, names.EXCLUDE_UUIDS, names.STRATEGY)
_ARRANGEMENTS: tuple[records.Arrangement, ...] = typing.get_args(records.Arrangement)
_STRATEGIES: tuple[records.Strategy, ...] = typing.get_args(records.Strategy)
_MOST_ITEMS = 256
_LONGEST_ITEM = 128
_UUID = re.compile(r"[\w-]+", re.ASCII)


def to_intent(
    asks: dict[str, tuple[records.Ask, ...]],
    annotations: Mapping[str, str],
    spoken: Sequence[declarations.Dialect],
    warnings: list[str],
) -> records.Intent:
    """Where two of the `spoken` dialects know one annotation, the earlier says what it means."""
    keys = _keys(annotations, spoken, warnings)
    selector = records.Selector(
        models=_agreed(annotations, keys[names.MODELS], _models) or (),
        exclude_models=_joined(annotations, keys[names.EXCLUDE_MODELS], _models),
        uuids=_agreed(annotations, keys[names.UUIDS], _uuids) or (),
        exclude_uuids=_joined(annotations, keys[names.EXCLUDE_UUIDS], _uuids),
    )
    _check_models_remain(selector, keys)
    _check_uuids_suffice(selector, asks, keys)
    return records.Intent(
        containers=asks,
        select=selector,
        arrangement=_one_of(annotations, names.CONTAINERS, _ARRANGEMENTS),
        strategy=_agreed(annotations, keys[names.STRATEGY], functools.partial(_strategy, warnings)),
        frameworks=_frameworks(annotations),
    )


def _keys(
    annotations: Mapping[str, str], spoken: Sequence[declarations.Dialect], warnings: list[str]
) -> Keys:
    """For each of our choices, the annotations of this pod that make it."""
    keys = {name: [name] if name in annotations else [] for name in _CHOICES}
    unread = {key for key in annotations.keys() & dialects.CHOICES if annotations[key].strip()}
    for dialect in spoken if unread else ():
        found = {key: ours for key, ours in dialect.choices.items() if key in unread}
        unread -= found.keys()
        for key, ours in found.items():
            if ours is None:
                warnings.append(f"annotation {key} has no effect here")
            elif (
                ours == names.EXCLUDE_MODELS
                and dialect.allowing_ends_denying
                and names.MODELS in found.values()
            ):
                warnings.append(
                    f"annotation {key} is ignored beside a list of allowed models, as in {dialect.name}"
                )
            else:
                keys[ours].append(key)
                if ours in (names.MODELS, names.EXCLUDE_MODELS):
                    warnings.append(f"annotation {key} matches whole words here: A10 is not A100")
    return keys


def _agreed(
    annotations: Mapping[str, str], keys: Sequence[str], read: Callable[[Mapping[str, str], str], T | None]
) -> T | None:
    values = [(key, value) for key in keys if (value := read(annotations, key))]
    if any(value != values[0][1] for _, value in values):
        said = " and ".join(f"{key}: {spelling.quote(annotations[key])}" for key, _ in values)
        raise refusals.Refusal(f"annotations {said} disagree; keep one")
    return values[0][1] if values else None


def _joined(
    annotations: Mapping[str, str],
    keys: Sequence[str],
    read: Callable[[Mapping[str, str], str], tuple[str, ...]],
) -> tuple[str, ...]:
    return tuple(dict.fromkeys(item for key in keys for item in read(annotations, key)))


def _strategy(warnings: list[str], annotations: Mapping[str, str], name: str) -> records.Strategy | None:
    if name == names.STRATEGY:
        return _one_of(annotations, name, _STRATEGIES)
    # Other tools list several policies, some of which have no counterpart here.
    words = [word.lower() for word in _items(annotations, name)]
    chosen = next((each for word in words for each in _STRATEGIES if each == word), None)
    if ignored := ",".join(word for word in words if word != chosen):
        warnings.append(
            f"annotation {name}: {spelling.quote(ignored)} has no effect here; "
            f"{spelling.advice(ignored, _STRATEGIES)}"
        )
    return chosen


def _frameworks(annotations: Mapping[str, str]) -> tuple[str, ...] | None:
    words = tuple(dict.fromkeys(word.lower() for word in _items(annotations, names.FRAMEWORKS)))
    if words == ("none",):
        return ()
    for word in words:
        if word not in frameworks.ALL:
            fix = "write it alone" if word == "none" else spelling.advice(word, [*frameworks.ALL, "none"])
            raise refusals.Refusal(
                f"annotation {names.FRAMEWORKS}: {spelling.quote(word)} is not a framework; {fix}"
            )
    return words or None


def _one_of(annotations: Mapping[str, str], name: str, valid: tuple[Word, ...]) -> Word | None:
    text = annotations.get(name, "").strip()
    chosen = next((word for word in valid if word == text.lower()), None)
    if text and not chosen:
        raise refusals.Refusal(
            f"annotation {name}: {spelling.quote(text)} is not known; {spelling.advice(text, valid)}"
        )
    return chosen


def _items(annotations: Mapping[str, str], name: str) -> tuple[str, ...]:
    text = annotations.get(name, "")
    items = tuple(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))
    if len(items) > _MOST_ITEMS or any(len(item) > _LONGEST_ITEM for item in items):
        raise refusals.Refusal(
            f"annotation {name}: {spelling.quote(text)} is too long; "
            f"list at most {_MOST_ITEMS} items of at most {_LONGEST_ITEM} characters, with commas between"
        )
    return items


def _models(annotations: Mapping[str, str], name: str) -> tuple[str, ...]:
    models = _items(annotations, name)
    for model in models:
        # Matching ignores punctuation, so a pattern or another separator would be misread in silence.
        if not selection.words(model) or re.search(r"[*?|;\n]", model):
            raise refusals.Refusal(
                f"annotation {name}: {spelling.quote(model)} is not a model; write a list like 'A10,L4'"
            )
    return models


def _uuids(annotations: Mapping[str, str], name: str) -> tuple[str, ...]:
    uuids = _items(annotations, name)
    for uuid in uuids:
        if uuid.isdecimal() or not _UUID.fullmatch(uuid):
            raise refusals.Refusal(
                f"annotation {name}: {spelling.quote(uuid)} is not a card's UUID; "
                "write a comma list of the GPU-... values that `nvidia-smi -L` prints"
            )
    return uuids


def _check_models_remain(selector: records.Selector, keys: Keys) -> None:
    if selector.models and not any(selection.accepts_model(selector, model) for model in selector.models):
        raise refusals.Refusal(
            f"annotation {keys[names.EXCLUDE_MODELS][0]}: "
            f"{spelling.quote(','.join(selector.exclude_models))} "
            f"excludes every model in {keys[names.MODELS][0]}; take one out of it"
        )


def _check_uuids_suffice(
    selector: records.Selector, asks: Mapping[str, tuple[records.Ask, ...]], keys: Keys
) -> None:
    if not selector.uuids:
        return
    allowed = {*map(selection.uuid_key, selector.uuids)} - {*map(selection.uuid_key, selector.exclude_uuids)}
    for container, its_asks in asks.items():
        if len(its_asks) > len(allowed):
            excluded = f", less {keys[names.EXCLUDE_UUIDS][0]}," if selector.exclude_uuids else ""
            raise refusals.Refusal(
                f"annotation {keys[names.UUIDS][0]}: {spelling.quote(','.join(selector.uuids))}{excluded} "
                "allows "
                f"{len(allowed)} of the {len(its_asks)} cards that container {spelling.quote(container)} "
                "needs; allow more cards"
            )
