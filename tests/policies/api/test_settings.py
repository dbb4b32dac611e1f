"""What the Settings document may say."""

import pytest

from gpuslice.text import yaml_reader
from policies.api import schema
from policies.codec import loader

HEADER = "apiVersion: gpuslice.io/v1\nkind: Settings\n"


def test_every_field_is_read():
    body = "dialects: []\nunits: {hami: 2Mi}\ntakeOverNvidiaGpu: true\n"
    body += "aliases: [{resource: a.io/t4, models: [T4]}]"
    alias = schema.Alias(resource="a.io/t4", models=("T4",))
    assert loader.load(HEADER + body, "file") == [
        schema.Settings(dialects=(), units={"hami": "2Mi"}, aliases=(alias,), take_over_nvidia_gpu=True)
    ]


@pytest.mark.parametrize(
    ("unit", "mib"), [("GiB", 1024), ("MiB", 1), ("10Mi", 10), ("MB", None), ("10", None)]
)
def test_units(unit, mib):
    assert schema.unit_mib(unit) == mib


@pytest.mark.parametrize(
    ("body", "fix"),
    [
        ("dialects: [hammi]", "did you mean 'hami'"),
        ("units: {gpushar: MiB}", "did you mean 'gpushare'"),
        ("units: {hami: lots}", "write GiB, MiB"),
        ("aliases: [{resource: cpu}]", "cannot be an alias"),
        ("aliases: [{resource: gpuslice.io/core}]", "cannot be an alias"),
        ("aliases: [{resource: a.io/b}, {resource: a.io/b}]", "listed twice"),
        ("takeOverNvidiaGpu: maybe", "true"),
        (f"---\n{HEADER}name: other", "already Settings"),
    ],
)
def test_a_fault_comes_with_its_fix(body, fix):
    with pytest.raises(yaml_reader.DocumentError, match=fix):
        loader.load(HEADER + body, "file")
