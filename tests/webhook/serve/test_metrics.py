import datetime

import pytest
from cryptography import x509

from certs import authority, rotation
from gpuslice.server import worker
from tests.certs import mounts
from tests.scraping import values
from tests.webhook import helpers
from webhook.mutate import admission
from webhook.serve import metrics, routes

PAGE = metrics.page(lambda: {"team": "line 3: wrong"}, lambda: None)


def post(pod):
    return (
        routes.create(lambda: helpers.NO_POLICIES).test_client().post(routes.PATH, data=helpers.review(pod))
    )


@pytest.mark.parametrize(
    ("pod", "outcome"),
    [
        (helpers.pod(helpers.container(core=5)), "patched"),
        (helpers.pod(helpers.container(core="lots")), "refused"),
        ({"spec": {"containers": '"allowed":false'}}, "allowed"),
    ],
)
def test_a_review_is_counted_by_its_outcome(pod, outcome):
    def counts():
        return values(PAGE, "admission_duration_seconds_count", "route", "outcome")

    expected = counts()
    expected[f"mutate/{outcome}"] += 2
    plain = routes.create(lambda: helpers.NO_POLICIES).extensions[worker.PLAIN_HANDLERS][routes.PATH]
    assert plain(helpers.review(pod), "") == post(pod).data
    assert counts() == expected


def test_a_fault_of_our_own_is_counted(monkeypatch):
    monkeypatch.setattr(admission, "decide", lambda *_: 1 / 0)
    before = values(PAGE, "admission_failures_total")[""]
    post(helpers.pod(helpers.container(core=5)))
    assert values(PAGE, "admission_failures_total") == {"": before + 1}


def test_policy_errors_are_counted_and_named():
    assert values(PAGE, "policy_errors") == {"": 1}
    assert values(PAGE, "policy_error_info", "configmap") == {"team": 1}


def test_the_expiry_is_that_of_the_certificate_being_served(tmp_path):
    issuer, now = authority.create_authority("test"), datetime.datetime.now(datetime.UTC)
    old, new = (authority.issue(issuer, ["a"], now - datetime.timedelta(days=days)) for days in (100, 0))
    mounts.write(tmp_path, old)
    page = metrics.page(dict, rotation.Rotation(tmp_path).expiry)
    for on_disk, served in ((old, old), (new._replace(key=old.key), old), (new, new)):
        mounts.write(tmp_path, on_disk)
        expiry = x509.load_pem_x509_certificate(served.certificate).not_valid_after_utc.timestamp()
        assert values(page, "certificate_expiry_timestamp_seconds") == {"": expiry}
