"""Finds misspelt names, which would otherwise silently leave a pod without its GPU, or on the wrong one."""

import functools
import re
from collections.abc import Iterator, Mapping

from gpuslice.api import names
from gpuslice.text import spelling
from policies.api import node_capacity
from webhook import dialects
from webhook.dialects import builtin
from webhook.model import pods, refusals

_OUR_PREFIX = re.compile(r"gpu-?slices?(\.[a-z]+)?/", re.IGNORECASE)
_AMOUNTS = node_capacity.RESOURCES
_SELECTORS = (names.MODELS, names.EXCLUDE_MODELS, names.UUIDS, names.EXCLUDE_UUIDS)
_ATTACHING = (names.ATTACHABLE, names.ATTACH_TO, names.ATTACH_CONTAINER)
_OPTIONS = (
    *(names.SPLIT, names.CONTAINERS, *_SELECTORS, names.STRATEGY, names.FRAMEWORKS, *_ATTACHING),
    *(names.LINKS, names.REPLICAS, names.GANG, names.GANG_SIZE),
)
_ATTACH_RECORDS = (names.ATTACHED, names.DETACH)
_RECORDS = (
    names.INTENT,
    names.PLACEMENT,
    names.RETRY,
    names.NOMINATION,
    names.ASKED,
    names.SELECTORS,
    names.REPLACED_SCHEDULER,
    names.EXPLAINED,
    names.RESIZE,
    names.RESIZED,
    names.BLOCKS_SCALE_DOWN,
    *_ATTACH_RECORDS,
)
_KNOWN = frozenset((names.REQUEST, *_OPTIONS, *_RECORDS, *dialects.ANNOTATIONS, *dialects.CHOICES))
_OTHER_CHOICES = sorted(dialects.CHOICES)
_KAI_PREFIXES = ("nvidia.com/", "kai.scheduler/", "run.ai/")
_NODE_LABEL = "nvidia.com/gpu.memory"  # some controllers copy a node's labels to its pods
_NONZERO = re.compile(r"[1-9]")
_LONGEST_NAME = 317  # Kubernetes allows no longer one, and the caches keep none


def meant_for_us(name: str) -> bool:
    """Whether the name has gpuslice's prefix, or a typo of it."""
    return "/" in name and (
        bool(_OUR_PREFIX.match(name)) or _is_our_domain(name.partition("/")[0][:_LONGEST_NAME])
    )


def check_resource(name: str, spoken: dialects.Enabled) -> None:
    """Refuses a typo of a dialect's resource. Names under unrelated prefixes are left alone."""
    known = (*spoken.by_resource, builtin.NVIDIA_GPU)
    meant = _meant(name[:_LONGEST_NAME], dialects.RESOURCES, 0.8)
    meant = meant if meant in spoken.by_resource else _respelt(name[:_LONGEST_NAME], known)
    if meant and name not in known:
        raise refusals.Refusal(f"{spelling.quote(name)} is not a known resource; did you mean {meant}?")


def check_amounts_in_annotations(pod: pods.Pod, spoken: dialects.Enabled, *, asks: bool) -> None:
    """Refuses another tool's amount that is written as an annotation, where it would be dropped."""
    for key, value in pod.annotations.items():
        if "/" not in key or key == builtin.NVIDIA_GPU or not _NONZERO.match(value.lstrip("0. ")):
            continue
        if key in spoken.by_resource and not any(key in member.container.limits for member in pod.members()):
            raise refusals.of_annotation(key, value, "is a resource; put it under a container's limits")
        copied = key == _NODE_LABEL and value.isdecimal()
        if key.startswith(_KAI_PREFIXES) and not (asks or copied or key in dialects.RESOURCES):
            for meant in spoken.by_annotation:
                if _plain(meant) == _plain(key.partition("/")[2]):
                    raise refusals.of_annotation(key, value, f"has an unknown name; did you mean {meant}?")


def check_annotations(
    annotations: Mapping[str, str], spoken: dialects.Enabled, *, asks: bool
) -> Iterator[str]:
    """Yields warnings. Unless the pod `asks` for a GPU, only a typo in a request refuses it."""
    for key, value in annotations.items():
        if key in _KNOWN or len(key) > _LONGEST_NAME:
            continue
        ours = meant_for_us(key)
        if ours:
            meant = _meant(names.PREFIX + key.partition("/")[2], (names.REQUEST, *_AMOUNTS, *_OPTIONS), 0.7)
        else:
            meant = _meant(key, (*spoken.by_annotation, *(_OTHER_CHOICES if asks else ())), 0.9)
        if not meant:
            if ours:
                yield f"annotation {spelling.quote(key)} is not one that gpuslice reads"
            continue
        fix = f"did you mean {meant}?"
        if meant in _AMOUNTS:
            short = meant.removeprefix(names.PREFIX)
            fix = f"put {meant} under a container's limits, or write {names.REQUEST}: {short}=..."
        problem = f"annotation {spelling.quote(key)}: {spelling.quote(value)} has an unknown name; {fix}"
        if asks or (meant in (names.REQUEST, *_AMOUNTS, *spoken.by_annotation) and _NONZERO.search(value)):
            raise refusals.Refusal(problem)
        yield problem


@functools.lru_cache(maxsize=1024)
def _is_our_domain(domain: str) -> bool:
    return bool(spelling.nearest(domain, [names.PREFIX.rstrip("/")], 0.85))


@functools.lru_cache(maxsize=1024)
def _meant(name: str, valid: tuple[str, ...], cutoff: float) -> str | None:
    """Compares without the prefix, which would make any two names look alike."""
    prefix, _, word = name.rpartition("/")
    siblings = {key.rpartition("/")[2]: key for key in valid if key.rpartition("/")[0] == prefix.lower()}
    nearest = spelling.nearest(word, siblings, cutoff)
    return siblings[nearest] if nearest else None


@functools.lru_cache(maxsize=1024)
def _respelt(name: str, valid: tuple[str, ...]) -> str | None:
    """The same word in another spelling, or under a prefix that is misspelt or lacks its ending."""
    prefix, _, word = name.lower().rpartition("/")
    for candidate in valid:
        its_prefix, _, its_word = candidate.rpartition("/")
        near = prefix.partition(".")[0] == its_prefix.partition(".")[0] or spelling.nearest(
            prefix, [its_prefix], 0.85
        )
        if _plain(word) == _plain(its_word) and near:
            return candidate
    return None


def _plain(word: str) -> str:
    return re.sub(r"[-._]|(?<=mem)ory|(?<=core)s", "", word.lower())
