"""Checks the way in: the webhook, its certificate, and what becomes of a GPU pod."""

import base64
import datetime
from collections.abc import Iterator

from cryptography import exceptions, x509

from cli.checks import facts, pods
from gpuslice.api import names

_SOON = datetime.timedelta(days=7)  # both renewers act long before this
_INJECT = "cert-manager.io/inject-ca-from"


def webhook(known: facts.Facts) -> Iterator[facts.Finding]:
    missing = [kind for kind in ("mutating", "validating") if not known.one(kind).get("webhooks")]
    for kind in missing:
        yield facts.Finding("FAULT", f"the {kind} webhook configuration gpuslice is missing", known.reinstall)
    if missing:
        return
    if known.runs_outside():
        yield facts.Finding("ok", "configured, and called by URL")
        return
    for namespace in {each["service"]["namespace"] for each in known.clients() if "service" in each}:
        if namespace != known.namespace:
            text = f"the API server calls it in namespace {namespace}, not {known.namespace}"
            yield facts.Finding("FAULT", text, f"pass --namespace {namespace}")
            return
    ready = {
        endpoint.get("targetRef", {}).get("name") or endpoint["addresses"][0]
        for each in known.all("endpoints")
        for endpoint in each.get("endpoints") or ()
        if endpoint.get("conditions", {}).get("ready", True)
    }
    if ready:
        yield facts.Finding("ok", f"configured, with {len(ready)} ready")
    else:
        yield facts.Finding(
            "FAULT",
            f"Service {names.WEBHOOK_SERVICE} has no ready endpoint, so GPU pods are refused",
            f"see {known.kubectl('describe deployment,service gpuslice-webhook')}",
        )
    yield from pods.unready(known, "webhook")


def certificate(known: facts.Facts) -> Iterator[facts.Finding]:
    if not known.clients():
        yield facts.Finding("unknown", "there is no webhook configuration to read it from", known.reinstall)
        return
    issued = _INJECT in known.one("mutating").get("metadata", {}).get("annotations", {})
    fix = (
        f"see {known.kubectl('describe certificate')}, and that cert-manager and its cainjector run"
        if issued
        else f"the webhook should renew it; see {known.kubectl('logs deploy/gpuslice-webhook')}"
    )
    bundles = [_certificates(each.get("caBundle")) for each in known.clients()]
    if not all(bundles):
        yield facts.Finding("FAULT", "a webhook rule has no readable caBundle", fix)
        return
    ends = min(max(each.not_valid_after_utc for each in bundle) for bundle in bundles)
    if known.runs_outside() or ends - known.now < _SOON:
        yield _expiry("the CA", ends, known.now, fix)
        return
    leaves = _certificates(known.one("cert-manager" if issued else "self-signed").get("leaf"))
    if leaves:
        yield _leaf(leaves[0], bundles, known, fix)
    else:
        yield facts.Finding("FAULT", "the webhook's Secret holds no certificate", fix)


def probe(known: facts.Facts) -> Iterator[facts.Finding]:
    answer, pod = known.answers["probe"], f"a dry-run GPU pod in namespace {known.probe_namespace}"
    if not isinstance(answer, facts.Failed):
        if names.INTENT not in answer["metadata"].get("annotations", {}):
            yield facts.Finding("FAULT", f"{pod} got past the webhook unchanged", known.reinstall)
        elif (scheduler := answer["spec"].get("schedulerName")) != names.SCHEDULER:
            fix = "keep the other webhook that sets schedulerName away from GPU pods"
            yield facts.Finding("FAULT", f"{pod} was given to the scheduler {scheduler}", fix)
        else:
            yield facts.Finding("ok", f"{pod} was admitted")
    elif "failed calling webhook" in answer.message:
        fix = "mend any fault above; else let the control plane reach port 8443 of the webhook's pods"
        if 'gpuslice.io"' not in answer.message:
            fix = "mend or remove that webhook, which is not gpuslice's"
        yield facts.Finding("FAULT", f"{pod} failed: {answer.message}", fix)
    elif 'gpuslice.io" denied the request' in answer.message:
        fix = "the webhook works; if the refusal is not meant, change the policy"
        yield facts.Finding("warning", f"{pod} was refused: {answer.message}", fix)
    elif "RuntimeClass" in answer.message:
        yield facts.Finding("FAULT", f"{pod} was refused: {answer.message}", "mend the runtime class")
    else:
        fix = (
            f"run it with the right to create pods in {known.probe_namespace}, lift what refused this one, "
            "or pass --probe-namespace"
        )
        yield facts.Finding("unknown", f"{pod} was not accepted: {answer.message}", fix)


def _leaf(
    leaf: x509.Certificate, bundles: list[list[x509.Certificate]], known: facts.Facts, fix: str
) -> facts.Finding:
    host = f"{names.WEBHOOK_SERVICE}.{known.namespace}.svc"
    if not all(any(_vouches(issuer, leaf, known.now) for issuer in bundle) for bundle in bundles):
        return facts.Finding("FAULT", "the caBundle does not trust the webhook's certificate", fix)
    if host not in (hosts := _hosts(leaf)):
        return facts.Finding(
            "FAULT", f"the certificate is for {', '.join(hosts) or 'no name'}, not {host}", fix
        )
    return _expiry("the certificate", leaf.not_valid_after_utc, known.now, fix)


def _expiry(what: str, end: datetime.datetime, now: datetime.datetime, fix: str) -> facts.Finding:
    if end <= now:
        return facts.Finding("FAULT", f"{what} expired on {end:%Y-%m-%d}", fix)
    if end - now < _SOON:
        return facts.Finding("warning", f"{what} expires on {end:%Y-%m-%d} and has not been renewed", fix)
    return facts.Finding("ok", f"{what} is valid until {end:%Y-%m-%d}")


def _certificates(encoded: str | None) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(base64.b64decode(encoded or ""))
    except ValueError:
        return []


def _vouches(issuer: x509.Certificate, leaf: x509.Certificate, now: datetime.datetime) -> bool:
    try:
        leaf.verify_directly_issued_by(issuer)
    except (ValueError, TypeError, exceptions.InvalidSignature):
        return False
    return issuer.not_valid_after_utc > now


def _hosts(leaf: x509.Certificate) -> list[str]:
    try:
        alternatives = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName)
    except x509.ExtensionNotFound:
        return []
    return alternatives.value.get_values_for_type(x509.DNSName)
