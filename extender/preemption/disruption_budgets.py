"""PodDisruptionBudgets, as far as choosing victims needs them. The API server has the last word."""

import itertools
from collections.abc import Sequence
from typing import Any

import msgspec

from extender.framework import pod_info
from gpuslice.api import node_selection, objects


class _Spec(objects.Fields):
    selector: dict[str, Any] | None = None


class _Status(objects.Fields):
    disruptions_allowed: int = 0


class Budget(objects.Object):
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)

    @property
    def obstacle(self) -> str:
        allowed = self.status.disruptions_allowed
        disruptions = f"{allowed} disruption{'s' * (allowed != 1)}"
        return f"PodDisruptionBudget {self.key} protects them: it allows {disruptions} now"

    def covers(self, claim: pod_info.Claim) -> bool:
        return claim.namespace == self.metadata.namespace and node_selection.selects_labels(
            self.spec.selector, dict(claim.labels)
        )


def allow(budgets: Sequence[Budget], victims: Sequence[pod_info.Claim]) -> bool:
    return not blocking(budgets, victims)


def blocking(budgets: Sequence[Budget], victims: Sequence[pod_info.Claim]) -> list[Budget]:
    covered = [[budget.covers(claim) for claim in victims] for budget in budgets]
    # The eviction API refuses a pod that two budgets cover.
    twice = [sum(column) > 1 for column in zip(*covered, strict=True)]
    return [
        budget
        for budget, row in zip(budgets, covered, strict=True)
        if sum(row) > budget.status.disruptions_allowed or any(itertools.compress(twice, row))
    ]
