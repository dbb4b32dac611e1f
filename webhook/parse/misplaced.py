"""Warns of a request that stands where nothing reads it."""

from collections.abc import Iterator

from gpuslice.api import names
from webhook import dialects
from webhook.model import pods
from webhook.parse import card_selectors

_OPTIONS = (
    *(names.SPLIT, names.CONTAINERS, names.STRATEGY, names.FRAMEWORKS, names.LINKS),
    *(names.REPLICAS, names.GANG, names.GANG_SIZE, *card_selectors.SELECTORS),
)
_ANNOTATIONS = frozenset((names.REQUEST, *_OPTIONS, *dialects.ANNOTATIONS, *dialects.CHOICES))


def labels(pod: pods.Pod) -> Iterator[str]:
    for key in sorted(pod.labels.keys() & _ANNOTATIONS - pod.annotations.keys()):
        yield f"label {key} has no effect; write it as an annotation"


def on_workload(kind: str, workload: pods.Metadata, template: pods.Pod) -> Iterator[str]:
    missing = {*_ANNOTATIONS, names.ATTACHABLE} - template.annotations.keys() - template.labels.keys()
    for what, keys in (("annotation", workload.annotations), ("label", workload.labels)):
        for key in sorted(missing.intersection(keys or ())):
            yield f"{what} {key} has no effect on the {kind} itself; annotate its pod template instead"
