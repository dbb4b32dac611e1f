"""The policies in force, and which of them applies."""

from collections.abc import Iterable, Mapping

from policies import schema

NO_POLICY = schema.PlacementPolicy(name="")


class PolicySet:
    """Immutable: an edit makes a new set, so one decision never sees half of it."""

    def __init__(self, policies: Iterable[schema.Policy] = ()) -> None:
        ordered = list(policies)
        self.settings = next(
            (each for each in ordered if isinstance(each, schema.Settings)), schema.Settings()
        )
        self.placements = sorted(
            (each for each in ordered if isinstance(each, schema.PlacementPolicy)),
            key=lambda policy: (-policy.priority, policy.name),
        )

    def exempts(self, namespace: str, pod_labels: Mapping[str, str]) -> bool:
        return any(
            namespace in each.namespaces and _has(pod_labels, each.pod_labels)
            for each in self.settings.exempt
        )

    def placement_for(self, namespace: str, pod_labels: Mapping[str, str]) -> schema.PlacementPolicy:
        for policy in self.placements:
            match = policy.match
            if (not match.namespaces or namespace in match.namespaces) and _has(pod_labels, match.pod_labels):
                return policy
        return NO_POLICY


def _has(labels: Mapping[str, str], wanted: Mapping[str, str]) -> bool:
    return all(labels.get(key) == value for key, value in wanted.items())
