"""Which cards a selector accepts."""

import functools
import re

from gpuslice.api import records


def words(model: str) -> list[str]:
    return re.findall(r"[^\W_]+", model.casefold())


@functools.lru_cache(maxsize=4096)
def names_model(wanted: str, model: str) -> bool:
    """Whether the words of `wanted` stand together in `model`: `a10` names `NVIDIA A10`, not `A100`."""
    needle = " ".join(words(wanted))
    return bool(needle) and f" {needle} " in f" {' '.join(words(model))} "


def accepts_model(selector: records.Selector, model: str) -> bool:
    if any(names_model(unwanted, model) for unwanted in selector.exclude_models):
        return False
    return not selector.models or any(names_model(wanted, model) for wanted in selector.models)


def accepts_size(selector: records.Selector, memory_mib: int) -> bool:
    return selector.min_memory_mib <= memory_mib <= (selector.max_memory_mib or memory_mib)


def uuid_key(uuid: str) -> str:
    """A UUID is the same in any case, and with or without NVIDIA's prefix."""
    return uuid.lower().removeprefix("gpu-")
