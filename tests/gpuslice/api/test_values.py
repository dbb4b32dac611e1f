import json
from fractions import Fraction

import pytest

from gpuslice.api import records, selection
from gpuslice.text import units, yaml_reader


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("4Gi", 2**32),
        ("1.5Gi", 3 * 2**29),
        ("4G", 4 * 10**9),
        ("1k", 1000),
        ("500m", Fraction(1, 2)),
        ("1e3", 1000),
        ("2E", 2 * 10**18),
    ],
)
def test_quantities_are_exact(text, value):
    assert units.parse_quantity(text) == value


@pytest.mark.parametrize("text", ["", "Gi", "4gi", "4 Gi", "1e999999", "\u0664", "9" * 100, "4Gi\n"])
def test_other_text_is_not_a_quantity(text):
    with pytest.raises(units.QuantityError):
        units.parse_quantity(text)


@pytest.mark.parametrize(
    ("wanted", "model", "matches"),
    [
        ("a10", "NVIDIA A10", True),
        ("A10", "NVIDIA A100-SXM4-80GB", False),
        ("A10", "NVIDIA A10G", False),
        ("a100 sxm4", "NVIDIA A100-SXM4-80GB", True),
        ("RTX-3090", "NVIDIA GeForce RTX 3090", True),
        ("-", "NVIDIA A10", False),
    ],
)
def test_models_match_on_whole_words(wanted, model, matches):
    assert selection.names_model(wanted, model) == matches


@pytest.mark.parametrize(
    ("kind", "stored"),
    [
        (
            records.Intent,
            {"containers": {"a": [{"memoryMiB": 4096, "core": 30}], "b": [{"memoryPercent": 25}]}},
        ),
        (records.Placement, {"containers": {"a": [{"uuid": "GPU-1", "memoryMiB": 4096, "core": 0}]}}),
        (
            records.Inventory,
            {"cards": [{"uuid": "GPU-1", "model": "A10", "memoryMiB": 24576, "healthy": True}]},
        ),
    ],
)
def test_a_record_keeps_its_published_form_and_passes_over_further_keys(kind, stored):
    record = records.decode(kind, json.dumps({"v": 1, **stored, "future": 1}))
    assert json.loads(records.encode(record)) == {"v": 1, **stored}
    with pytest.raises(records.RecordError, match="version 2"):
        records.decode(kind, json.dumps({"v": 2, **stored}))


@pytest.mark.parametrize(
    "share", [{"memoryMiB": -1}, {"memoryMiB": 1, "core": 101}, {"core": 1}, {"memoryMiB": 0.5}]
)
def test_a_record_with_an_impossible_share_is_refused(share):
    with pytest.raises(records.RecordError):
        records.decode(records.Intent, json.dumps({"v": 1, "containers": {"a": [share]}}))


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOMB, "use fewer aliases"),
        ("a: &a [*a]", "use fewer aliases"),
        ("[" * 500, "nested more than"),
        ("#" * (yaml_reader.MAX_BYTES + 1), "larger than the limit"),
        ("a: \x00", "control characters"),
        ("a: !!python/name:os.system", "line 1"),
    ],
    ids=["alias bomb", "cycle", "deep", "large", "binary", "tag"],
)
def test_a_hostile_document_is_refused(text, message):
    with pytest.raises(yaml_reader.DocumentError, match=message):
        yaml_reader.load(text, "f")
