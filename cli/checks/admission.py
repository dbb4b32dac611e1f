"""Checks the webhook, its certificate, and whether a GPU pod is admitted."""

import base64
import datetime
from collections.abc import Iterator

from cryptography import x509

from certs import renewal
from cli.checks import facts, pods
from gpuslice.api import names

_SOON = datetime.timedelta(days=7)  # the webhook and cert-manager both renew long before this
_INJECT = "cert-manager.io/inject-ca-from"


def webhook(known: facts.Facts) -> Iterator[facts.Finding]:
    missing = [kind for kind in ("mutating", "validating") if not known.one(kind).get("webhooks")]
    for kind in missing:
        yield facts.fault(f"The {kind} webhook configuration gpuslice is missing.", known.reinstall)
    if missing:
        return
    if known.runs_outside():
        yield facts.ok("The webhook is configured, and the API server calls it by URL.")
        return
    namespaces = {client["service"]["namespace"] for client in known.clients() if "service" in client}
    if other := min(namespaces - {known.namespace}, default=""):
        text = f"The API server calls the webhook in namespace {other}, not in {known.namespace}."
        yield facts.fault(text, f"Run this command with --namespace {other}.")
        return
    ready = {
        endpoint.get("targetRef", {}).get("name") or endpoint["addresses"][0]
        for endpoint_slice in known.all("endpoints")
        for endpoint in endpoint_slice.get("endpoints") or ()
        if endpoint.get("conditions", {}).get("ready", True)
    }
    if ready:
        yield facts.ok(f"The webhook is configured, and is ready in {len(ready)} of its pods.")
    else:
        text = f"Service {names.WEBHOOK_SERVICE} has no ready endpoint, so new GPU pods are refused."
        yield facts.fault(text, f"Run {known.kubectl('describe deployment,service gpuslice-webhook')}.")
    yield from pods.unready(known, "webhook")


def certificate(known: facts.Facts) -> Iterator[facts.Finding]:
    if not known.clients():
        yield facts.unknown("There is no webhook configuration to read the CA from.", known.reinstall)
        return
    if issued := _INJECT in known.one("mutating").get("metadata", {}).get("annotations", {}):
        fix = f"Run {known.kubectl('describe certificate')}. Check that cert-manager and its cainjector run."
    else:
        fix = f"The webhook should renew it by itself. Read {known.kubectl('logs deploy/gpuslice-webhook')}."
    bundles = [_certificates(client.get("caBundle")) for client in known.clients()]
    if not all(bundles):
        yield facts.fault("A rule of the webhook configuration has no readable caBundle.", fix)
        return
    ends = min(max(authority.not_valid_after_utc for authority in bundle) for bundle in bundles)
    host = f"{names.WEBHOOK_SERVICE}.{known.namespace}.svc"
    if known.runs_outside() or ends - known.now < _SOON:
        yield _expiry("The webhook's CA", ends, known.now, fix)
    elif not (chain := _certificates(known.one("cert-manager" if issued else "self-signed").get("leaf"))):
        yield facts.fault("The webhook's Secret holds no certificate.", fix)
    elif not all(any(_is_issuer(ca, chain[0], known.now) for ca in bundle) for bundle in bundles):
        yield facts.fault("The configuration's caBundle does not trust the webhook's certificate.", fix)
    elif host not in (hosts := renewal.hosts(chain[0])):
        yield facts.fault(f"The certificate is for {', '.join(hosts) or 'no name'}, not {host}.", fix)
    else:
        yield _expiry("The webhook's certificate", chain[0].not_valid_after_utc, known.now, fix)


def dry_run(known: facts.Facts) -> Iterator[facts.Finding]:
    answer, pod = known.answers["probe"], f"A dry-run GPU pod in namespace {known.probe_namespace}"
    if not isinstance(answer, facts.Failed):
        if names.INTENT not in answer["metadata"].get("annotations", {}):
            yield facts.fault(f"{pod} was admitted without being handled by the webhook.", known.reinstall)
        elif (scheduler := answer["spec"].get("schedulerName")) != names.SCHEDULER:
            fix = "Another webhook sets schedulerName. Make it skip GPU pods."
            yield facts.fault(f"{pod} was given to the scheduler {scheduler}, not to gpuslice's.", fix)
        else:
            yield facts.ok(f"{pod} was admitted.")
        return
    text = f"{pod} was refused: {answer.message}"
    if "failed calling webhook" in text and 'gpuslice.io"' not in text:
        yield facts.fault(text, "Repair or remove the webhook that the message names. It is not gpuslice's.")
    elif "failed calling webhook" in text:
        port = known.flag("webhook", "--listen").rpartition(":")[2] or "8443"
        fix = (
            f"Fix the faults above. If there are none, let the API server reach port {port} of webhook pods. "
            "If it cannot reach pods at all, set the Helm value webhook.hostNetwork."
        )
        yield facts.fault(text, fix)
    elif 'gpuslice.io" denied the request' in text:
        yield facts.warning(text, "The webhook works. If such a pod should be allowed, change the policy.")
    elif "RuntimeClass" in text:
        yield facts.fault(text, "Fix the faults of the check `runtime class`.")
    else:
        fix = (
            "Check that you may create such a pod there, or choose another namespace with --probe-namespace."
        )
        yield facts.unknown(text, fix)


def _expiry(what: str, end: datetime.datetime, now: datetime.datetime, fix: str) -> facts.Finding:
    if end <= now:
        return facts.fault(f"{what} expired on {end:%Y-%m-%d}.", fix)
    if end - now < _SOON:
        return facts.warning(f"{what} expires on {end:%Y-%m-%d} and has not been renewed.", fix)
    return facts.ok(f"{what} is valid until {end:%Y-%m-%d}.")


def _certificates(encoded: str | None) -> list[x509.Certificate]:
    return renewal.certificates(base64.b64decode(encoded or ""))


def _is_issuer(authority: x509.Certificate, leaf: x509.Certificate, now: datetime.datetime) -> bool:
    return renewal.has_signed(authority, leaf) and authority.not_valid_after_utc > now
