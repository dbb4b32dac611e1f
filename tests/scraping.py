"""Reads a metrics page as Prometheus would."""

from prometheus_client import parser


def values(page, name, *labels):
    """The samples of `gpuslice_NAME` by these labels' values, joined with slashes."""
    families = parser.text_string_to_metric_families(page().decode())
    samples = [each for family in families for each in family.samples if each.name == f"gpuslice_{name}"]
    found = {"/".join(each.labels[label] for label in labels): each.value for each in samples}
    assert len(found) == len(samples), samples
    return found
