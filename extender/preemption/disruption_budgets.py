"""PodDisruptionBudgets, as far as choosing victims needs them. The API server has the last word."""

from collections.abc import Sequence

import msgspec

from extender.framework import pod_info
from gpuslice.api import objects


class _Expression(objects.Fields):
    key: str
    operator: str
    values: tuple[str, ...] = ()

    def holds(self, labels: dict[str, str]) -> bool:
        any_value = self.operator in ("Exists", "DoesNotExist")
        present = self.key in labels if any_value else labels.get(self.key) in self.values
        return present == (self.operator in ("In", "Exists"))


class _Selector(objects.Fields):
    match_labels: dict[str, str] = msgspec.field(default_factory=dict)
    match_expressions: tuple[_Expression, ...] = ()


class _Spec(objects.Fields):
    selector: _Selector | None = None


class _Status(objects.Fields):
    disruptions_allowed: int = 0


class Budget(objects.Object):
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)

    def covers(self, claim: pod_info.Claim) -> bool:
        selector = self.spec.selector
        if selector is None or claim.namespace != self.metadata.namespace:
            return False
        labels = dict(claim.labels)
        return selector.match_labels.items() <= labels.items() and all(
            expression.holds(labels) for expression in selector.match_expressions
        )


def allow(budgets: Sequence[Budget], victims: Sequence[pod_info.Claim]) -> bool:
    covered = [[budget.covers(claim) for claim in victims] for budget in budgets]
    # The eviction API refuses a pod that two budgets cover.
    return all(sum(column) < 2 for column in zip(*covered, strict=True)) and all(
        sum(row) <= budget.status.disruptions_allowed for budget, row in zip(budgets, covered, strict=True)
    )
