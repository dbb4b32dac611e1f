"""The variables that keep frameworks and model servers from taking more of a card than the share."""

from collections.abc import Collection, Sequence

from agent.model import limiters
from gpuslice.api import frameworks, names, records

# The CUDA context and its libraries count towards the share, and lie outside a framework's own pool.
_CONTEXT_MIB = 640
_SGLANG_STATIC = 0.85  # of the pool. Its activations and CUDA graphs lie outside its fraction.
# JAX reads both names and fails if both have a value. Programs mostly set the older, so we set that one.
_JAX_NEWER_FRACTION = "XLA_CLIENT_MEM_FRACTION"
_PYTORCH_NEWER_OPTIONS = "PYTORCH_ALLOC_CONF"


def variables(
    shares: Sequence[records.Share],
    cards: Sequence[records.Card],
    *,
    wanted: Collection[str] = frameworks.USUAL,
    own: Collection[str] = (),
    unseen: bool = False,
    limited: bool = False,
) -> dict[str, str]:
    """`own` names the container's variables, and `unseen` says that it has more, through envFrom.

    Where it is `limited` at a hard level, the card seems the size of the share, so no fraction is set.
    """
    size_mib = {card.uuid: card.memory_mib for card in cards}
    parts = [
        _pool_mib(share) / size_mib[share.uuid] for share in shares if share.memory_mib < size_mib[share.uuid]
    ]
    if not parts:
        return {}
    fraction = _text(min(parts))
    found: dict[str, str] = {}
    if frameworks.JAX in wanted and not {limiters.JAX_FRACTION, _JAX_NEWER_FRACTION}.intersection(own):
        # Emptying the newer name takes back an image's value, which is a fraction of the whole card.
        capped = {limiters.JAX_FRACTION: fraction, _JAX_NEWER_FRACTION: ""}
        found |= dict([frameworks.GROW_AS_NEEDED[frameworks.JAX]]) if unseen or limited else capped
    if frameworks.TENSORFLOW in wanted:
        found |= [frameworks.GROW_AS_NEEDED[frameworks.TENSORFLOW]]
    if frameworks.PYTORCH in wanted and not limited and _PYTORCH_NEWER_OPTIONS not in own:
        found[limiters.PYTORCH_OPTIONS] = f"per_process_memory_fraction:{fraction}"
    return {name: value for name, value in found.items() if name not in own}


def fractions(
    shares: Sequence[records.Share],
    cards: Sequence[records.Card],
    levels: Collection[str],
    wanted: Collection[str],
) -> dict[str, str]:
    """For command lines. `levels` are those that limit the container.

    vLLM takes its fraction of the card's total memory, and SGLang of what is free as it starts. A hard limit
    shrinks both to the share, and MPS only what is free.
    """
    size_mib, hard = {card.uuid: card.memory_mib for card in cards}, records.has_level(levels, records.HARD)
    of_card = min(_pool_mib(share) / size_mib[share.uuid] for share in shares)
    of_share = min(_pool_mib(share) / share.memory_mib for share in shares)
    found = {names.FRACTION_VARIABLE: _text(of_share if hard else of_card)}
    if frameworks.SGLANG in wanted:
        # Without a limit, neighbours may have ended by the time it starts, so all of the card may be free.
        of_free = 1 if hard or records.MPS in levels else of_card
        found[names.FREE_FRACTION_VARIABLE] = _text(_SGLANG_STATIC * of_free)
    return found


def _text(fraction: float) -> str:
    return f"{max(int(fraction * 10_000), 1) / 10_000:.4f}"


def _pool_mib(share: records.Share) -> float:
    return share.memory_mib - min(_CONTEXT_MIB, share.memory_mib / 2)
