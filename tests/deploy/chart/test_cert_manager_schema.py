"""The chart's Issuers and Certificates against cert-manager's published CRDs."""

import os
import pathlib

import jsonschema
import pytest
import yaml

VARIABLE = "CERT_MANAGER_CRDS"


def closed(schema):
    """The API server drops an unknown field, so here one is an error."""
    result = dict(schema)
    if "properties" in schema:
        result["properties"] = {name: closed(field) for name, field in schema["properties"].items()}
        result.setdefault("additionalProperties", False)
    if "items" in schema:
        result["items"] = closed(schema["items"])
    return result


@pytest.mark.skipif(
    not os.environ.get(VARIABLE), reason=f"{VARIABLE} names no directory of cert-manager's CRDs"
)
@pytest.mark.parametrize("kind", ["Issuer", "Certificate"])
def test_the_objects_fit_the_published_schema(render, kind):
    files = pathlib.Path(os.environ[VARIABLE]).glob("*.yaml")
    schemas = [
        version["schema"]["openAPIV3Schema"]
        for file in files
        for document in yaml.safe_load_all(file.read_text())
        if document
        and document["kind"] == "CustomResourceDefinition"
        and document["spec"]["names"]["kind"] == kind
        for version in document["spec"]["versions"]
        if version["name"] == "v1"
    ]
    assert schemas, f"{VARIABLE} is {os.environ[VARIABLE]}, which has no CRD of {kind}"
    validator = jsonschema.Draft4Validator(closed(schemas[0]))
    objects = [
        document for (found, _), document in render(tls={"mode": "cert-manager"}).items() if found == kind
    ]
    assert len(objects) == 2
    for document in objects:
        validator.validate(document)
        assert not validator.is_valid(document | {"spec": document["spec"] | {"misspelt": True}})
