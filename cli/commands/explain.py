"""`gpuslice explain`"""

import json
import pathlib
import sys
from typing import Any

import click

_NAME_LABEL = "kubernetes.io/metadata.name"  # the API server puts it on every namespace


@click.command("explain")
@click.argument("file")
@click.option("--policy", "policy_file", metavar="FILE", help="Policies to apply, bare or in ConfigMaps.")
@click.option(
    "--namespace-label",
    "namespace_labels",
    metavar="KEY=VALUE",
    multiple=True,
    help="A label of the pods' namespace, overriding a Namespace in FILE. Repeatable.",
)
@click.option(
    "-o", "--output", type=click.Choice(["text", "json"]), default="text", help="json is the admitted pod."
)
def command(file: str, policy_file: str | None, namespace_labels: tuple[str, ...], output: str) -> None:
    """Show what admission does to a manifest, without a cluster.

    FILE holds Pods or workloads, with their ResourceClaims or templates, as YAML or JSON;
    - is standard input. A refusal exits 1.
    """
    from policies.api import policy_set
    from policies.codec import loader
    from webhook import public as webhook

    if file == policy_file == "-":
        raise click.UsageError("standard input can hold the manifest or the policies, not both")
    given = dict(map(_label, namespace_labels))
    loaded = loader.load(*read_file(policy_file)) if policy_file else ()
    manifest = read_file(file)
    found = webhook.manifests.find(*manifest)
    declared = webhook.manifests.namespace_labels(*manifest)
    policies = policy_set.PolicySet(
        loaded, look_up=lambda name: {_NAME_LABEL: name, **declared.get(name, {}), **given}
    )
    claims = webhook.manifests.find_claims(*manifest)
    served = [_explain_claim(claim, shown=output == "text") for claim in claims]
    admitted = []
    for pod in found:
        try:
            decision = webhook.manifests.decide(pod, policies, claims)
        except webhook.Refusal as refusal:
            click.echo(f"{pod} is refused: {refusal}", err=True)
            continue
        admitted.append(webhook.manifests.admitted(pod, decision))
        if output == "text":
            lines = webhook.describe_decision(decision, with_policy=policy_file is not None)
            click.echo("\n  ".join([str(pod), *lines]))
        for warning in decision.warnings:
            click.echo(f"Warning: {pod}: {warning}", err=True)
    if len(admitted) < len(found) or not all(served):
        sys.exit(1)
    if output == "json":
        click.echo(json.dumps(_one_object(admitted), indent=2))


def _explain_claim(claim: Any, *, shown: bool) -> bool:
    """False if it is refused."""
    from webhook import public as webhook

    try:
        lines = webhook.describe_requests(claim.requests()) or ["it is left to its DRA driver"]
    except webhook.Refusal as refusal:
        click.echo(f"{claim} is refused: {str(refusal).partition(': ')[2]}", err=True)
        return False
    if shown:
        click.echo("\n  ".join([str(claim), *lines]))
    return True


def _label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise click.UsageError(f"--namespace-label {text!r} is not KEY=VALUE; write it like team=research")
    return key.strip(), value.strip()


def read_file(file: str) -> tuple[bytes, str]:
    """The content and its name for messages. It reads only enough to tell that a file is too large."""
    from gpuslice.text import yaml_reader

    if file == "-":
        return sys.stdin.buffer.read(yaml_reader.MAX_BYTES + 1), "standard input"
    try:
        with pathlib.Path(file).open("rb") as stream:
            return stream.read(yaml_reader.MAX_BYTES + 1), file
    except OSError as error:
        raise click.ClickException(
            f"cannot read {file}: {error.strerror}; give a YAML or JSON file"
        ) from error


def _one_object(pods: list[Any]) -> Any:
    return pods[0] if len(pods) == 1 else {"apiVersion": "v1", "kind": "List", "items": pods}
