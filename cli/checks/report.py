"""Runs every check, and words the result."""

from collections.abc import Callable, Iterator, Mapping

from cli.checks import admission, control_plane, facts, nodes

Results = Mapping[str, list[facts.Finding]]
Check = Callable[[facts.Facts], Iterator[facts.Finding]]

CHECKS: dict[str, Check] = {
    "kubernetes": control_plane.kubernetes,
    "webhook": admission.webhook,
    "certificate": admission.certificate,
    "scheduler": control_plane.scheduler,
    "agents": nodes.agents,
    "sockets": nodes.sockets,
    "hand-over": nodes.handover,
    "taints": nodes.taints,
    "runtime class": control_plane.runtime_class,
    "policies": control_plane.policies,
    "admission": admission.probe,
}
_WORST_FIRST = ("FAULT", "unknown", "warning", "ok")
_MOST_LINES = 10  # for one check: a fault of a thousand nodes is the same fault
_VERDICTS = {
    0: "No fault found.",
    1: "gpuslice has a fault.",
    3: "No fault found, but not everything could be checked.",
}


def judge(known: facts.Facts, checks: Mapping[str, Check] = CHECKS) -> Results:
    results: dict[str, list[facts.Finding]] = {}
    for name, check in checks.items():
        found = results[name] = []
        try:
            for finding in check(known):
                found.append(finding)  # one by one, to keep those that came before an unread fact
        except facts.Unread as error:
            fix = "run it as a user with that right" if error.status in (401, 403) else "try again"
            found.append(facts.Finding("unknown", str(error), fix))
        found.sort(key=lambda each: _WORST_FIRST.index(each.level))
    return results


def exit_status(results: Results) -> int:
    levels = {each.level for found in results.values() for each in found}
    return 1 if "FAULT" in levels else 3 if "unknown" in levels else 0


def lines(results: Results) -> Iterator[str]:
    for name, found in results.items():
        for each in found[:_MOST_LINES]:
            yield f"{each.level:8} {name:14} {_plain(each.text)}"
            if each.fix:
                yield f"{'':23} fix: {_plain(each.fix)}"
        if len(found) > _MOST_LINES:
            yield f"{'':8} {name:14} and {len(found) - _MOST_LINES} more"
    yield _VERDICTS[exit_status(results)]


def _plain(text: str) -> str:
    """Text from the cluster must not start a line of its own or steer the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
