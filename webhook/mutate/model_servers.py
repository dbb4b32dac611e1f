"""Gives vLLM and SGLang the flag that keeps them within a share. Without it they take most of the card."""

import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gpuslice.api import frameworks, names, records
from gpuslice.text import units
from policies.api import schema
from webhook.model import patches, pods
from webhook.parse import pod_request

USUAL_CARD_MIB = 80 * 1024  # where the cluster's cards are not known
_OPTION = re.compile(r"""(--[\w-]+)(?=[=\s\\]+["']?([^\s"';&]+))""")
_SHELLS = ("sh", "bash", "ash", "dash", "zsh")

LargestCard = Callable[[Sequence[records.Selector]], int]  # the MiB of the largest that these allow, or 0


class _Server(NamedTuple):
    framework: str
    title: str
    flag: str
    variable: str
    starts: re.Pattern[str]  # in a command line
    image: re.Pattern[str]  # of one that starts it by itself

    def runs_in(self, container: pods.Container) -> bool:
        by_image = not container.command and self.image.search(container.image or "")
        return bool(by_image or self.starts.search(" ".join(container.command_line)))

    def written(self, container: pods.Container) -> str | None:
        """The flag's value. The last wins, and it may have underscores or be cut short."""
        found = [
            value
            for flag, value in _OPTION.findall(" ".join(container.command_line))
            if len(flag) >= len("--mem-f") and self.flag.startswith(flag.replace("_", "-"))
        ]
        return found[-1] if found else None

    def may_run_in(self, container: pods.Container) -> bool:
        """Behind an entrypoint or a wrapper. Another command, such as `sleep`, would fail on a flag."""
        wrapped = not container.command or self.framework in " ".join(container.command_line)
        return wrapped and not any(server.runs_in(container) for server in _SERVERS)

    @property
    def argument(self) -> str:
        return f"{self.flag}=$({self.variable})"


_SERVERS = (
    _Server(
        frameworks.VLLM,
        "vLLM",
        "--gpu-memory-utilization",
        names.FRACTION_VARIABLE,
        re.compile(r"\bvllm serve\b|\bvllm\.entrypoints\."),
        re.compile(r"(^|/)vllm-openai([:@]|$)"),
    ),
    _Server(
        frameworks.SGLANG,
        "SGLang",
        "--mem-fraction-static",
        names.FREE_FRACTION_VARIABLE,
        re.compile(r"\bsglang serve\b|\bsglang\.launch_server\b"),
        re.compile(r"(?!)"),  # its image starts a shell
    ),
)


def fit(
    request: pod_request.Request, policy: schema.PlacementPolicy, largest_card: LargestCard
) -> tuple[list[patches.Operation], list[str]]:
    """The patch, and the warnings. A container with whole cards keeps the server's own default."""
    intent, patch, warnings = request.intent, list[patches.Operation](), list[str]()
    if not intent or intent.attach:
        return patch, warnings
    asking = [demand for demand in request.demands if demand.asks and demand.member.role != "init container"]
    for server in _SERVERS:
        named = server.framework in (intent.frameworks or ())
        serving = [demand for demand in asking if server.runs_in(demand.member.container)]
        if named and len(asking) == 1 and not serving:
            container = asking[0].member.container
            serving = asking if server.may_run_in(container) or server.written(container) else []
        if named and not serving:
            warnings.append(
                f"no container is seen to start {server.title}; give it {server.argument} yourself"
            )
        for demand in serving:
            if all(ask.memory_percent == 100 for ask in demand.asks):
                continue
            if (value := server.written(demand.member.container)) is not None:
                card_mib = largest_card((intent.select, policy.require.selector, demand.asks[0].select))
                problems = _excess(server, value, demand.asks, policy, card_mib or USUAL_CARD_MIB)
            elif named:
                problems = _add_flag(server, demand.member, patch)
            else:
                problems = _unfitted(server, policy)
            warnings += (f"{demand.member.label}: {problem}" for problem in problems)
    return patch, warnings


def _add_flag(server: _Server, member: pods.PodContainer, patch: list[patches.Operation]) -> Iterator[str]:
    container = member.container
    words = container.command_line
    in_script = any(posixpath.basename(word) in _SHELLS for word in words) and any(
        re.fullmatch(r"-[a-z]*c[a-z]*", word) for word in words
    )
    if in_script:
        yield f"a shell's script cannot be given a flag; write {server.argument} in it"
    elif not (words or server.runs_in(container)):  # `args` would replace the image's own
        yield f"it has no args to add to; write its args, or {server.argument} among them"
    elif container.args is None:
        patch.append(patches.add(f"{member.pointer}/args", [server.argument]))
    else:
        patch.append(patches.add(f"{member.pointer}/args/-", server.argument))


def _unfitted(server: _Server, policy: schema.PlacementPolicy) -> Iterator[str]:
    if not _sees_its_share(policy):
        yield (
            f"{server.title} takes most of its card, which is more than this share; "
            f"add the annotation {names.FRAMEWORKS}: {server.framework}"
        )


def _excess(
    server: _Server, value: str, asks: Sequence[records.Ask], policy: schema.PlacementPolicy, card_mib: int
) -> Iterator[str]:
    if _sees_its_share(policy) or not re.fullmatch(r"\d{0,3}\.?\d{1,20}", value, re.ASCII):
        return
    share_mib = min(ask.memory_mib or card_mib * ask.memory_percent // 100 for ask in asks)
    if (taken_mib := int(float(value) * card_mib)) > share_mib:
        yield (
            f"{server.flag} {value} is {units.format_mib(taken_mib)} of a card of "
            f"{units.format_mib(card_mib)}, and the share is {units.format_mib(share_mib)}; "
            f"remove the flag, and add the annotation {names.FRAMEWORKS}: {server.framework}"
        )


def _sees_its_share(policy: schema.PlacementPolicy) -> bool:
    """Under a hard limit the card seems the size of the share."""
    return policy.require.level in (records.HARD, *records.HARD_LEVELS)
