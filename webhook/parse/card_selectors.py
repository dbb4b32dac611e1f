"""Reads the annotations with which a pod selects its cards, and builds its intent."""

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
Keys = Mapping[str, Mapping[str, str]]  # for each of our annotations, those on the pod that mean it

SELECTORS = (names.MODELS, names.EXCLUDE_MODELS, names.UUIDS, names.EXCLUDE_UUIDS)
_ARRANGEMENTS: tuple[records.Arrangement, ...] = typing.get_args(records.Arrangement)
_STRATEGIES: tuple[records.Strategy, ...] = typing.get_args(records.Strategy)
_REPLICAS: tuple[records.Replicas, ...] = typing.get_args(records.Replicas)
_MOST_ITEMS = 256
_LONGEST_ITEM = 128
_UUID = re.compile(r"[\w-]+", re.ASCII)


def to_intent(
    asks: dict[str, tuple[records.Ask, ...]],
    annotations: Mapping[str, str],
    spoken: Sequence[declarations.Dialect],
    warnings: list[str],
) -> records.Intent:
    """`spoken` are the enabled dialects. If two know one annotation, the earlier says what it means."""
    keys = _keys(annotations, spoken, warnings)
    selector = records.Selector(
        models=_agreed(keys[names.MODELS], _models) or (),
        exclude_models=_joined(keys[names.EXCLUDE_MODELS], _models),
        uuids=_agreed(keys[names.UUIDS], _uuids) or (),
        exclude_uuids=_joined(keys[names.EXCLUDE_UUIDS], _uuids),
    )
    _check_models_remain(selector, keys)
    _check_uuids_suffice(selector, asks, keys)
    return records.Intent(
        containers=asks,
        select=selector,
        arrangement=_one_of(names.CONTAINERS, annotations.get(names.CONTAINERS, ""), _ARRANGEMENTS),
        strategy=_agreed(keys[names.STRATEGY], lambda name, text: _strategy(name, text, warnings)),
        frameworks=_frameworks(annotations.get(names.FRAMEWORKS, "")),
        linked=_linked(annotations.get(names.LINKS, ""), asks, warnings),
        replicas=_one_of(names.REPLICAS, annotations.get(names.REPLICAS, ""), _REPLICAS) or "any",
    )


def _keys(
    annotations: Mapping[str, str], enabled: Sequence[declarations.Dialect], warnings: list[str]
) -> Keys:
    keys = {
        key: {key: annotations[key]} if key in annotations else {} for key in (*SELECTORS, names.STRATEGY)
    }
    unread = {key for key in annotations.keys() & dialects.CHOICES if annotations[key].strip()}
    for dialect in enabled if unread else ():
        found = {key: ours for key, ours in dialect.choices.items() if key in unread}
        unread -= found.keys()
        ignores_excluded = dialect.allowing_ends_denying and names.MODELS in found.values()
        for key, ours in found.items():
            if ours is None:
                warnings.append(f"annotation {key} has no effect in gpuslice")
            elif ours == names.EXCLUDE_MODELS and ignores_excluded:
                warnings.append(
                    f"annotation {key} is ignored next to a list of allowed models, as in {dialect.name}"
                )
            else:
                keys[ours][key] = annotations[key]
                if ours in (names.MODELS, names.EXCLUDE_MODELS):
                    warnings.append(f"annotation {key} matches whole words in gpuslice: A10 is not A100")
    return keys


def _agreed(synonyms: Mapping[str, str], read: Callable[[str, str], T | None]) -> T | None:
    values = {key: value for key, text in synonyms.items() if (value := read(key, text))}
    if len(set(values.values())) > 1:
        listed = " and ".join(f"{key}: {spelling.quote(synonyms[key])}" for key in values)
        raise refusals.Refusal(f"annotations {listed} disagree; keep one")
    return next(iter(values.values()), None)


def _joined(synonyms: Mapping[str, str], read: Callable[[str, str], tuple[str, ...]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(item for key, text in synonyms.items() for item in read(key, text)))


def _strategy(name: str, text: str, warnings: list[str]) -> records.Strategy | None:
    if name == names.STRATEGY:
        return _one_of(name, text, _STRATEGIES)
    # Other tools list several policies, some of which gpuslice does not have.
    words = [word.lower() for word in _items(name, text)]
    chosen = next((strategy for word in words for strategy in _STRATEGIES if strategy == word), None)
    if ignored := ",".join(word for word in words if word != chosen):
        fix = spelling.advice(ignored, _STRATEGIES)
        warnings.append(f"annotation {name}: {spelling.quote(ignored)} has no effect in gpuslice; {fix}")
    return chosen


def _frameworks(text: str) -> tuple[str, ...] | None:
    words = tuple(dict.fromkeys(word.lower() for word in _items(names.FRAMEWORKS, text)))
    if words == ("none",):
        return ()
    for word in words:
        if word not in frameworks.ALL:
            fix = "write it alone" if word == "none" else spelling.advice(word, [*frameworks.ALL, "none"])
            raise refusals.of_annotation(names.FRAMEWORKS, word, f"is not a framework; {fix}")
    return words or None


def _linked(text: str, asks: Mapping[str, tuple[records.Ask, ...]], warnings: list[str]) -> bool:
    required = _one_of(names.LINKS, text, ("required", "preferred")) == "required"
    several = any(len(shares) > 1 for shares in asks.values())
    if required and not several:
        warnings.append(
            f"annotation {names.LINKS} has no effect, because no container asks for several cards"
        )
    return required and several


def _one_of(name: str, text: str, valid: tuple[Word, ...]) -> Word | None:
    text = text.strip()
    chosen = next((word for word in valid if word == text.lower()), None)
    if text and not chosen:
        raise refusals.of_annotation(name, text, f"is not known; {spelling.advice(text, valid)}")
    return chosen


def _items(name: str, text: str) -> tuple[str, ...]:
    items = tuple(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))
    if len(items) > _MOST_ITEMS or any(len(item) > _LONGEST_ITEM for item in items):
        fix = f"list at most {_MOST_ITEMS} items of at most {_LONGEST_ITEM} characters, with commas between"
        raise refusals.of_annotation(name, text, f"is too long; {fix}")
    return items


def _models(name: str, text: str) -> tuple[str, ...]:
    models = _items(name, text)
    if name in dialects.CHOICES:  # HAMi and Volcano put this before every model, also before `Tesla T4`
        models = tuple(dict.fromkeys(re.sub(r"(?i)^nvidia-(?=.)", "", model) for model in models))
    for model in models:
        # Matching ignores punctuation, so a pattern or another separator would be silently misread.
        if not selection.words(model) or re.search(r"[*?|;/&+\t\n]|[^\w\x00-\x7f]", model):
            raise refusals.of_annotation(name, model, "is not a model; write a list like 'A10,L4'")
    return models


def _uuids(name: str, text: str) -> tuple[str, ...]:
    uuids = _items(name, text)
    for uuid in uuids:
        if uuid.isdecimal() or not _UUID.fullmatch(uuid):
            fix = "list the GPU-... values that `gpuslice nodes -o wide` prints, with commas between"
            raise refusals.of_annotation(name, uuid, f"is not a card's UUID; {fix}")
    return uuids


def _check_models_remain(selector: records.Selector, keys: Keys) -> None:
    if selector.models and not any(selection.accepts_model(selector, model) for model in selector.models):
        allowing, excluding = (next(iter(keys[name])) for name in (names.MODELS, names.EXCLUDE_MODELS))
        problem = f"excludes every model in {allowing}; exclude fewer models, or allow another"
        raise refusals.of_annotation(excluding, ",".join(selector.exclude_models), problem)


def _check_uuids_suffice(
    selector: records.Selector, requests: Mapping[str, tuple[records.Ask, ...]], keys: Keys
) -> None:
    allowed = {*map(selection.uuid_key, selector.uuids)} - {*map(selection.uuid_key, selector.exclude_uuids)}
    for container, shares in requests.items():
        if selector.uuids and len(shares) > len(allowed):
            name = spelling.quote(container)
            problem = f"allows {len(allowed)} of the {len(shares)} cards that container {name} needs"
            if selector.exclude_uuids:
                problem += f", once those in {next(iter(keys[names.EXCLUDE_UUIDS]))} are excluded"
            listing = next(iter(keys[names.UUIDS]))
            raise refusals.of_annotation(listing, ",".join(selector.uuids), f"{problem}; allow more cards")
