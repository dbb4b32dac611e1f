"""Runs every check, and formats the findings."""

from collections.abc import Callable, Iterator, Mapping

from cli.checks import admission, autoscaling, claims, control_plane, facts, migration, nodes
from cli.printers import text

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
    "autoscaler": autoscaling.autoscaler,
    "other tools": migration.other_tools,
    "quotas": migration.old_quotas,
    "policies": control_plane.policies,
    "claims": claims.claims,
    "admission": admission.dry_run,
}
_WORST_FIRST = ("FAULT", "unknown", "warning", "ok")
_MOST_LINES = 10  # for one check, since a thousand nodes may all have the same fault
_VERDICTS = {
    0: "No fault was found.",
    1: "gpuslice has a fault. Each line marked FAULT is followed by its fix.",
    3: "No fault was found, but not everything could be checked.",
}


def run_checks(known: facts.Facts, checks: Mapping[str, Check] = CHECKS) -> Results:
    results: dict[str, list[facts.Finding]] = {}
    for name, check in checks.items():
        found = results[name] = []
        try:
            for finding in check(known):
                found.append(finding)  # one by one, to keep those that came before a ReadError
        except facts.ReadError as error:
            fix = "Run this as a user who has that permission." if error.status in (401, 403) else facts.RETRY
            found.append(facts.unknown(f"The check could not be made: {error}", fix))
        found.sort(key=lambda finding: _WORST_FIRST.index(finding.level))
    return results


def exit_status(results: Results) -> int:
    levels = {finding.level for found in results.values() for finding in found}
    return 1 if "FAULT" in levels else 3 if "unknown" in levels else 0


def lines(results: Results) -> Iterator[str]:
    for name, found in results.items():
        for finding in found[:_MOST_LINES]:
            yield f"{finding.level:8} {name:14} {text.plain(finding.text)}"
            if finding.fix:
                yield f"{'':23} fix: {text.plain(finding.fix)}"
        if len(found) > _MOST_LINES:
            yield f"{'':8} {name:14} ... and {len(found) - _MOST_LINES} more"
    yield _VERDICTS[exit_status(results)]
