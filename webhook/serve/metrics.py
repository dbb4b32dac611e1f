"""The webhook's metrics."""

from collections.abc import Callable, Iterator, Mapping

from gpuslice.server import metrics

_ADMISSION = metrics.histogram("admission", "Time to answer an admission review.", ["route", "outcome"])
FAILURES = metrics.counter("admission_failures", "Reviews on which the webhook's own code failed.")
# Made now, so that a rate sees the first review, and no review pays for looking up labels.
MUTATE = {outcome: _ADMISSION.labels("mutate", outcome) for outcome in ("patched", "allowed", "refused")}
VALIDATE_POLICY = {
    outcome: _ADMISSION.labels("validate-policy", outcome) for outcome in ("allowed", "refused")
}


def page(problems: Callable[[], Mapping[str, str]], expiry: Callable[[], float | None]) -> metrics.Page:
    def state() -> Iterator[metrics.Family]:
        yield from metrics.of_policies(problems())
        if (moment := expiry()) is not None:
            meaning = "When the certificate that the webhook serves expires."
            yield metrics.gauge("certificate_expiry_timestamp_seconds", meaning, (), {(): moment})

    return metrics.page([_ADMISSION, FAILURES], state)
