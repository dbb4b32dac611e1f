"""Reads a metrics page as Prometheus would."""

from prometheus_client import parser


def values(page, name, *labels):
    """The samples of `gpuslice_NAME` by these labels' values, joined with slashes."""
    families = parser.text_string_to_metric_families(page().decode())
    samples = [
        sample for family in families for sample in family.samples if sample.name == f"gpuslice_{name}"
    ]
    found = {"/".join(sample.labels[label] for label in labels): sample.value for sample in samples}
    assert len(found) == len(samples), samples
    return found
