"""The optional PodMonitor, rules and dashboard. `promtool` runs the rules."""

import json
import shutil
import subprocess

import yaml

from deploy import manifests
from deploy.local.artifacts import tools
from deploy.local.components import charts

ON = {name: {"enabled": True} for name in ("podMonitor", "alerts", "dashboard")}
OPTIONAL = {("PodMonitor", "gpuslice"), ("PrometheusRule", "gpuslice"), ("ConfigMap", "gpuslice-dashboard")}

WEBHOOK, AGENT = (f'up{{job="gpuslice", container="{part}", node="n"}}' for part in ("webhook", "agent"))
TENANT = '{namespace="a", pod="p", container="c", uuid="u"}'
ADMISSIONS = 'gpuslice_admission_duration_seconds_bucket{{le="{}"}}'.format
WAITING = 'gpuslice_waiting_pods{reason="no_core"}'
STRANDED = 'gpuslice_fleet_memory_stranded_bytes{{model="A10", cause="no_compute", pod="{}"}}'.format
# An hour, by the minute, of a cluster that is near each threshold and over none.
HEALTHY = {
    WEBHOOK: "1x60",
    'up{job="gpuslice", container="webhook", node="m"}': "0x60",
    AGENT: "1x55 0 0 0 1 1",
    'gpuslice_extender_leader{pod="a"}': "1x60",
    'gpuslice_extender_leader{pod="b"}': "0x60",
    'gpuslice_card_healthy{node="n", uuid="u"}': "1x60",
    f"gpuslice_container_memory_granted_bytes{TENANT}": "100x60",
    f"gpuslice_container_memory_used_bytes{TENANT}": "105x60",
    WAITING: "1x60",
    'gpuslice_waiting_longest_seconds{reason="no_core"}': "1700x60",
    'gpuslice_waiting_longest_seconds{reason="gated"}': "9000x60",
    'gpuslice_fleet_memory_grantable_bytes{model="A10"}': "100x60",
    STRANDED("a"): "20x60",
    STRANDED("b"): "20x60",
    "gpuslice_certificate_expiry_timestamp_seconds": f"{15 * 86400}x60",
    ADMISSIONS("0.5"): "0+100x60",
    ADMISSIONS("2.5"): "0+100x60",
    ADMISSIONS("+Inf"): "0+100x60",
    "gpuslice_admission_failures_total": "3x60",
    'gpuslice_bind_duration_seconds_count{outcome="bound"}': "0+10x60",
    'gpuslice_bind_duration_seconds_count{outcome="failed"}': "0+1x60",
    'gpuslice_allocate_duration_seconds_count{node="n", outcome="granted"}': "0+10x60",
    'gpuslice_allocate_duration_seconds_count{node="n", outcome="refused"}': "3x60",
    'gpuslice_evictions_total{node="n", outcome="blocked"}': "3x60",
}
FAULTS = {
    "WebhookDown": {WEBHOOK: "0x60"},
    "NoScheduler": {'gpuslice_extender_leader{pod="a"}': "1x30 stale"},
    "AgentDown": {AGENT: "0x60"},
    "CardUnhealthy": {'gpuslice_card_healthy{node="n", uuid="u"}': "0x60"},
    "ContainerOverShare": {f"gpuslice_container_memory_used_bytes{TENANT}": "120x60"},
    "PodsWaiting": {'gpuslice_waiting_longest_seconds{reason="no_core"}': "0+60x60"},
    "CapacityStranded": {STRANDED("a"): "30x60"},
    "PolicyInvalid": {'gpuslice_policy_error_info{configmap="team"}': "1x60"},
    "CertificateExpiring": {"gpuslice_certificate_expiry_timestamp_seconds": f"{13 * 86400}x60"},
    "AdmissionSlow": {ADMISSIONS("0.5"): "0+90x60"},
    "AdmissionFailing": {"gpuslice_admission_failures_total": "0x55 1x4"},
    "BindsFailing": {'gpuslice_bind_duration_seconds_count{outcome="failed"}': "0+5x60"},
    "AllocateRefused": {'gpuslice_allocate_duration_seconds_count{node="n", outcome="refused"}': "0x55 1x4"},
    "EvictionBlocked": {'gpuslice_evictions_total{node="n", outcome="blocked"}': "0+6x60"},
}


def case(changes, *firing):
    """With these changes to a healthy cluster, exactly these alerts fire."""
    series = [{"series": name, "values": values} for name, values in (HEALTHY | changes).items()]
    expected = [{"labels": f'{{alertname="Gpuslice{name}"}}', "value": 1} for name in firing]
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    return {
        "name": str(changes),
        "interval": "1m",
        "input_series": series,
        "promql_expr_test": [{"expr": query, "eval_time": "60m", "exp_samples": expected}],
    }


def test_each_alert_fires_for_its_own_fault_and_no_other(render, tmp_path):
    group, _ = render(monitoring=ON)["PrometheusRule", "gpuslice"]["spec"]["groups"]
    alerts = group["rules"]
    assert {rule["alert"] for rule in alerts} == {f"Gpuslice{name}" for name in FAULTS}
    assert all(rule["annotations"].keys() == {"summary", "description"} for rule in alerts)
    cases = [case(changes, name) for name, changes in FAULTS.items()]
    cases += [case({}), case(FAULTS["CapacityStranded"] | {WAITING: "0x60"})]
    run_rules(tmp_path, group, cases)


def test_the_recording_rules_count_a_gap_once_and_a_replaced_agent_not_twice(render, tmp_path):
    _, group = render(monitoring=ON)["PrometheusRule", "gpuslice"]["spec"]["groups"]
    pod = (
        'gpuslice_pod_granted_cards{{node="n", uuid="u", uid="{0}", namespace="{0}", instance="{1}"}}'.format
    )
    card = 'gpuslice_card_memory_granted_bytes{{node="n", instance="{}"}}'.format
    series = {  # No marker ends the old agent's series.
        card("old"): "0x10",
        card("new"): "_x14 0x16",
        pod("stays", "old"): "0.5x10",
        pod("stays", "new"): "_x14 0.5x16",
        pod("ends", "old"): "1x10",
        pod("begins", "new"): "_x14 1x16",
        # This is left from before a restart of Prometheus, which writes no marker either.
        'gpuslice:pod_granted:cards{node="n", uuid="u", uid="gone", namespace="gone"}': "1",
    }
    minutes = {"stays": 15, "ends": 10, "begins": 17}
    check = {
        "expr": "sum by (namespace) (sum_over_time(gpuslice:workload_granted:card_seconds[1h])) / 60",
        "eval_time": "40m",
        "exp_samples": [{"labels": f'{{namespace="{name}"}}', "value": n} for name, n in minutes.items()],
    }
    given = [{"series": name, "values": values} for name, values in series.items()]
    run_rules(tmp_path, group, [{"interval": "1m", "input_series": given, "promql_expr_test": [check]}])


def run_rules(tmp_path, group, cases):
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [group]}))
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": cases}))
    result = subprocess.run(
        [tools.promtool(), "test", "rules", "test.yaml"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_each_is_off_until_it_is_asked_for(render):
    assert render(monitoring=ON).keys() - render().keys() == OPTIONAL
    labelled = render(monitoring={"alerts": {"enabled": True, "labels": {"release": "mine"}}})
    assert labelled.keys() & OPTIONAL == {("PrometheusRule", "gpuslice")}
    assert labelled["PrometheusRule", "gpuslice"]["metadata"]["labels"]["release"] == "mine"


def test_values_that_an_earlier_release_stored_still_render(tmp_path):
    chart = shutil.copytree(charts.CHART, tmp_path / "chart")
    values = yaml.safe_load((chart / "values.yaml").read_text())
    del values["monitoring"]
    (chart / "values.yaml").write_text(yaml.safe_dump(values))
    template = (manifests.helm_environment(), "template", charts.RELEASE, chart, "--kube-version=1.34.0")
    assert "monitoring" not in charts.helm(*template)
    assert "grafana_dashboard" in charts.helm(*template, "--set=monitoring.dashboard.enabled=true")


def test_the_dashboard_arrives_whole_and_uses_the_chosen_data_source(render):
    found = render(monitoring=ON)["ConfigMap", "gpuslice-dashboard"]
    dashboard = json.loads(found["data"]["gpuslice.json"])
    assert dashboard == json.loads((charts.CHART / "dashboard.json").read_text())
    sources = {panel["datasource"]["uid"] for panel in dashboard["panels"] if panel["type"] != "row"}
    assert sources == {"${datasource}"}
