"""Reads the annotations by which a pod chooses among cards, and folds them into its intent."""

import re
import typing
from collections.abc import Mapping

from gpuslice import names, records, selection, spelling
from webhook import refusals

Word = typing.TypeVar("Word", bound=str)

_ARRANGEMENTS: tuple[records.Arrangement, ...] = typing.get_args(records.Arrangement)
_STRATEGIES: tuple[records.Strategy, ...] = typing.get_args(records.Strategy)
_MOST_ITEMS = 256
_LONGEST_ITEM = 128
_UUID = re.compile(r"[\w-]+", re.ASCII)


def to_intent(asks: dict[str, tuple[records.Ask, ...]], annotations: Mapping[str, str]) -> records.Intent:
    selector = records.Selector(
        models=_models(annotations, names.MODELS),
        exclude_models=_models(annotations, names.EXCLUDE_MODELS),
        uuids=_uuids(annotations, names.UUIDS),
        exclude_uuids=_uuids(annotations, names.EXCLUDE_UUIDS),
    )
    _check_models_remain(selector)
    _check_uuids_suffice(selector, asks)
    return records.Intent(
        containers=asks,
        select=selector,
        arrangement=_one_of(annotations, names.CONTAINERS, _ARRANGEMENTS),
        strategy=_one_of(annotations, names.STRATEGY, _STRATEGIES),
    )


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


def _check_models_remain(selector: records.Selector) -> None:
    if selector.models and not any(selection.accepts_model(selector, model) for model in selector.models):
        raise refusals.Refusal(
            f"annotation {names.EXCLUDE_MODELS}: {spelling.quote(','.join(selector.exclude_models))} "
            f"excludes every model in {names.MODELS}; take one out of it"
        )


def _check_uuids_suffice(selector: records.Selector, asks: Mapping[str, tuple[records.Ask, ...]]) -> None:
    if not selector.uuids:
        return
    allowed = {*map(selection.uuid_key, selector.uuids)} - {*map(selection.uuid_key, selector.exclude_uuids)}
    for container, its_asks in asks.items():
        if len(its_asks) > len(allowed):
            excluded = f", less {names.EXCLUDE_UUIDS}," if selector.exclude_uuids else ""
            raise refusals.Refusal(
                f"annotation {names.UUIDS}: {spelling.quote(','.join(selector.uuids))}{excluded} allows "
                f"{len(allowed)} of the {len(its_asks)} cards that container {spelling.quote(container)} "
                "needs; allow more cards"
            )
