"""A real Prometheus scrapes a node with two simulated H100s, one shared and one held whole."""

import base64
import json
import re
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
import yaml

from aliquot.kube.kinds import CLUSTER_POLICIES, PODS, SECRETS
from aliquot.scheduler.placeholders import LABEL as PLACEHOLDER
from tests.e2e import upstream
from tests.e2e.cluster import POLICY, REPO, Cluster
from tests.e2e.node_programs import fault, holding
from tests.e2e.waiting import wait_for, wait_until_equal
from tests.e2e.workloads import Pods
from tests.integration.sim.programs import KEEP_BUSY, python
from tests.manual import yaml_in

NODE = "node-1"
CHART = REPO / "deploy/chart"
EVERYTHING = [f"--set=metrics.{part}.enabled=true" for part in ("serviceMonitor", "alerts", "dashboard")]
UPSTREAM_METRICS = ["DEV_GPU_TEMP", "DEV_POWER_USAGE", "DEV_SM_CLOCK", "DEV_GPU_UTIL", "DEV_FB_USED"]


@pytest.fixture(scope="module")
def shared():
    values = "--set=sharing.mode=fractional,metrics.readers={default/prometheus}"
    values += ",scheduler.defaults.memoryMiB=1234,scheduler.autoscaler=karpenter"
    with Cluster.started("metrics", "up", values, GPUS="2xH100") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def tools(shared):
    return Path(shared.dev("prometheus").strip())


@pytest.fixture(scope="module")
def rendered(shared):
    text = shared.helm("template", "aliquot", CHART, "--kube-version=1.34.3", *EVERYTHING)
    return {(obj["kind"], obj["metadata"]["name"]): obj for obj in yaml.safe_load_all(text) if obj}


@pytest.fixture(scope="module")
def tenants(shared):
    shared.wait_offering(NODE, 20)
    pods = Pods(shared)
    pods.create("whole", holding(64))
    pods.wait("whole")
    share = {"nvidia.com/gpu": 1, "nvidia.com/gpumem": 4096, "nvidia.com/gpucores": 30}
    pods.create("busy", ("python3", *python(KEEP_BUSY)[1:]), share)
    pods.create("idle", holding(1024), share, annotations={"aliquot.dev/memory-limit": "6Gi"})
    for name in ("busy", "idle"):
        pods.wait(name)
    return pods


def scrape_config(monitor, cluster):
    """What the Prometheus Operator makes of a ServiceMonitor, as far as ours needs."""
    ((label, value),) = monitor["spec"]["selector"]["matchLabels"].items()

    def secret(name, key):
        return base64.b64decode(cluster.get(SECRETS, name, cluster.namespace)["data"][key]).decode()

    selected = "__meta_kubernetes_service_label_" + re.sub(r"\W", "_", label)
    return [
        {
            "job_name": endpoint["port"],
            "honor_labels": endpoint["honorLabels"],
            "authorization": {"credentials": secret(**endpoint["authorization"]["credentials"])},
            "kubernetes_sd_configs": [{"role": "endpoints", "kubeconfig_file": str(cluster.kubeconfig)}],
            "relabel_configs": [
                {"action": "keep", "source_labels": [selected], "regex": value},
                {
                    "action": "keep",
                    "source_labels": ["__meta_kubernetes_endpoint_port_name"],
                    "regex": endpoint["port"],
                },
                {"source_labels": ["__meta_kubernetes_service_name"], "target_label": "job"},
                {"source_labels": ["__meta_kubernetes_pod_name"], "target_label": "pod"},
            ],
        }
        for endpoint in monitor["spec"]["endpoints"]
    ]


@pytest.fixture(scope="module")
def query(shared, tools, rendered, tenants, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    config = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
        "rule_files": ["aliquot.json", "aliquot-bill.json"],
        "scrape_configs": scrape_config(rendered["ServiceMonitor", "aliquot"], shared),
    }
    (folder / "prometheus.json").write_text(json.dumps(config))
    for name in ("aliquot", "aliquot-bill"):
        (folder / f"{name}.json").write_text(json.dumps(rendered["PrometheusRule", name]["spec"]))
    command = [tools / "prometheus", "--config.file=prometheus.json", "--storage.tsdb.path=data"]
    with shared.network():
        server = subprocess.Popen([*command, "--web.listen-address=127.0.0.1:9090"], cwd=folder, env={})

    def run(expression, by=None):
        """The values, or with `by` a mapping from that label to them."""
        try:
            with shared.network():
                answer = httpx2.get(
                    "http://127.0.0.1:9090/api/v1/query", params={"query": expression}, trust_env=False
                )
        except httpx2.TransportError as error:
            raise AssertionError(error) from error
        assert answer.is_success, answer.text
        found = [
            (each["metric"].get(by), float(each["value"][1])) for each in answer.json()["data"]["result"]
        ]
        return dict(found) if by else [value for _, value in found]

    try:
        wait_for(lambda: run('up{job="aliquot-agent"} == 1'), "the first scrape")
        yield run
    finally:
        server.kill()
        server.wait()


def in_agent(cluster, *command, **options):
    name = cluster.ready_pod("agent", NODE)["metadata"]["name"]
    return cluster.kubectl("exec", "--namespace", cluster.namespace, name, "--", *command, **options)


def test_each_pod_has_its_own_figures(query):
    used = {"busy": 528, "idle": 1552, "whole": 592}
    wait_until_equal(
        lambda: query("aliquot_tenant_memory_used_bytes / 2^20", "pod"), used, "each pod's memory"
    )
    assert query("hami_vgpu_memory_used_bytes / 2^20", "pod") == used
    assert query("aliquot_tenant_memory_granted_bytes / 2^20", "pod") == {"busy": 4096, "idle": 6144}
    assert query("aliquot_tenant_memory_booked_bytes / 2^20", "pod") == {"idle": 4096}
    wait_for(
        lambda: query('rate(aliquot_tenant_gpu_seconds_total{pod="busy"}[10s]) > 0.05'), "the busy pod's time"
    )
    assert query('aliquot_tenant_gpu_seconds_total{pod="idle"}') == [0]


def test_a_cards_figures_appear_once_and_name_a_pod_only_if_they_are_its_own(query, shared):
    agent = shared.ready_pod("agent", NODE)["metadata"]["name"]
    expected = {"whole": 592, agent: 528 + 1552}
    wait_until_equal(
        lambda: query("sum by (pod) (DCGM_FI_DEV_FB_USED)", "pod"), expected, "the cards' memory"
    )


def test_the_bill_has_what_the_namespace_booked_and_used(query, tenants):
    def billed(name):
        return f'sum_over_time(namespace:aliquot_{name}:step{{namespace="{tenants.namespace}"}}[1h])'

    wait_for(lambda: query(f"{billed('gpu_used_seconds')} > 0"), "the busy pod's time")
    # A whole card, and two shares of 30% and 4096 MiB, which came later.
    (card,) = query('aliquot_gpu_memory_usable_bytes{gpu="0"}')

    def adds_up():
        """Prometheus records the rules one after the other, so a query can fall between two."""
        ratio = query(f"{billed('memory_booked_byte_seconds')} / {billed('gpu_booked_seconds')}")
        assert len(ratio) == 1 and (card + (8 << 30)) / 1.6 * 0.999 < ratio[0] < card
        part = query(f"{billed('memory_used_byte_seconds')} / {billed('memory_booked_byte_seconds')}")
        assert len(part) == 1 and 0 < part[0] < 0.04
        return True

    wait_for(adds_up, "every rule to be recorded")


def test_the_manuals_query_gives_a_servers_load(query, tenants):
    expression = yaml_in("tasks/autoscaling.md")[-1]["metadata"]["query"].replace(
        '"team"', f'"{tenants.namespace}"'
    )
    wait_for(lambda: query(expression.replace("server-.*", "busy") + " > 0.05"), "the busy pod's load")
    assert wait_for(lambda: query(expression.replace("server-.*", "idle")), "the idle pod's load") == [0]


def test_a_pod_that_fits_no_card_has_a_placeholder_while_it_waits(shared, tenants):
    def placeholders():
        pods = shared.list(PODS, shared.namespace, PLACEHOLDER)
        return [each.get("reason") for pod in pods for each in pod["status"].get("conditions", ())]

    tenants.create("another-whole")
    wait_until_equal(placeholders, ["Unschedulable"], "a placeholder")
    tenants.delete("another-whole")
    wait_until_equal(placeholders, [], "the placeholder to go")


def queries_in(dashboard):
    expressions = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    return [re.sub(r"\$\w+", ".*", re.sub(r"\$__(rate_interval|range)", "20s", each)) for each in expressions]


def test_every_dashboard_query_returns_data(query, rendered):
    ours = queries_in(json.loads(rendered["ConfigMap", "aliquot-dashboard"]["data"]["aliquot.json"]))
    names = [*UPSTREAM_METRICS, "PROF_PIPE_TENSOR_ACTIVE"]
    theirs = [f'DCGM_FI_{name}{{instance=~".+", gpu=~"0|1"}}' for name in names]
    if upstream.FOLDER:
        theirs += queries_in(json.loads(upstream.text_of("dcgm-exporter-dashboard.json")))
    assert len(ours) > 10
    wait_until_equal(lambda: [each for each in ours + theirs if not query(each)], [], "data for every query")


def test_promtool_passes_the_rules_and_the_metrics(shared, tools, tenants):
    subprocess.run(
        [tools / "promtool", "test", "rules", Path(__file__).with_name("alert_cases.yaml")], check=True
    )
    text = in_agent(shared, "aliquot", "metrics")

    def remarks(lines):
        done = subprocess.run(
            [tools / "promtool", "check", "metrics"], input=lines, capture_output=True, text=True
        )
        return done.stderr.splitlines()

    assert "aliquot_tenant_gpu_seconds_total{" in text
    # Its remarks on style, such as the label `modelName`, are about names that are dcgm-exporter's.
    assert [line for line in remarks(text) if not re.match(r"DCGM_FI_\w+ .* should ", line)] == []
    scheduler = shared.scrape("controller")
    assert 'aliquot_scheduler_binds_total{result="bound"} 3' in scheduler
    # The one on the suffix `_count` is about a name that is HAMi's.
    assert [line.split()[0] for line in remarks(scheduler)] == ["hami_gpu_shared_count"]


def test_top_and_doctor_work_in_the_agents_pod_and_the_snapshot_stays_there(shared, tenants):
    view = in_agent(shared, "aliquot", "top")
    assert all(f"/{name}/main" in view or f"{name[1:]}/main" in view for name in ("busy", "idle", "whole")), (
        view
    )
    checks = json.loads(in_agent(shared, "aliquot", "doctor", "--json", check=False).stdout)["checks"]
    assert [each["check"] for each in checks if each["outcome"] != "passed"] == ["fabric"], checks
    address = shared.ready_pod("agent", NODE)["status"]["podIP"]
    with shared.network():
        assert httpx2.get(f"http://{address}:9400/snapshot", trust_env=False).status_code == 403


@pytest.mark.parametrize("component", ["agent", "controller"])
def test_only_those_that_the_admin_named_may_scrape(shared, component):
    shared.kubectl("create", "serviceaccount", "prometheus", "--namespace=default", check=False)
    named, other = (
        shared.kubectl("create", "token", account, "--namespace=default").strip()
        for account in ("prometheus", "default")
    )
    tokens = [None, "nonsense", other, named, shared.metrics_token()]
    answers = [shared.ask_for_metrics(component, token=token) for token in tokens]
    assert [answer.status_code for answer in answers] == [401, 401, 403, 200, 200]
    assert "metrics.readers" in answers[2].text
    assert shared.ask_for_metrics(component, path="healthz").status_code == 200


def test_the_scrapers_token_opens_nothing_else(shared):
    account = f"--as=system:serviceaccount:{shared.namespace}:aliquot-metrics"
    for thing in ("/metrics", "gpunodes", "pods"):
        assert shared.kubectl("auth", "can-i", "get", thing, account, check=False).stdout.strip() == "no"


def test_top_on_the_node_itself_shows_pods_with_their_shares(shared, tenants):
    snapshot = json.loads(shared.on(NODE, sys.executable, "-m", "aliquot", "top", "--json"))
    shares = {
        tenant["name"].split("/")[1]: (tenant["share"]["memory"], len(tenant["pids"]))
        for gpu in snapshot["gpus"]
        for tenant in gpu["tenants"]
    }
    assert shares == {"busy": (4 << 30, 1), "idle": (6 << 30, 1), "whole": (None, 1)}
    assert [gpu["strangers"] for gpu in snapshot["gpus"]] == [[], []]


def test_why_knows_the_charts_defaults_without_the_right_to_read_deployments(shared, tenants):
    resources = "--resource=nodes,gpunodes.aliquot.dev,pods,resourcequotas"
    shared.kubectl("create", "clusterrole", "viewer", "--verb=get,list", resources)
    shared.kubectl("create", "clusterrolebinding", "viewer", "--clusterrole=viewer", "--user=viewer")
    wait_for(lambda: shared.kubectl("auth", "can-i", "list", "nodes", "--as=viewer"), "the role to hold")
    config = yaml.safe_load(shared.kubeconfig.read_text())
    config["users"][0]["user"]["as"] = "viewer"
    (kubeconfig := shared.kubeconfig.with_name("viewer.conf")).write_text(json.dumps(config))
    tenants.create("unsized", holding(64), {"nvidia.com/gpu": 3, "nvidia.com/gpucores": 10})
    said = shared.kubectl("aliquot", "why", f"{tenants.namespace}/unsized", "--kubeconfig", kubeconfig)
    assert "1234 MiB" in said and "is not ready" not in said


def test_a_repeated_xid_is_counted_and_alerts(query, shared):
    for _ in range(2):
        fault(shared, NODE, "xid:1:48")
    wait_until_equal(lambda: query("aliquot_gpu_xids_total", "gpu"), {"0": 0, "1": 2}, "both XIDs")
    wait_until_equal(lambda: query("aliquot_gpu_healthy", "gpu"), {"0": 1, "1": 0}, "the GPU's health")
    assert query("DCGM_FI_DEV_XID_ERRORS", "gpu") == {"0": 0, "1": 48}
    wait_until_equal(
        lambda: query('ALERTS{alertstate="firing"}', "alertname"), {"AliquotGPUFault": 1}, "the alert"
    )


def test_status_and_why_name_a_fault_a_lost_config_and_a_missing_controller(shared, tenants):
    def said():
        why = [shared.kubectl("aliquot", "why", f"{tenants.namespace}/{name}") for name in ("whole", "busy")]
        texts = [" ".join(each.split()) for each in (shared.kubectl("aliquot", "status"), "".join(why))]
        signs = ("not healthy", "no ConfigMap gone", "controller is not ready", "agent is not ready")
        return [[sign in text for sign in signs] for text in texts]

    fault(shared, NODE, "xid:0:79")
    wait_until_equal(said, [[True, False, False, False]] * 2, "the fault")
    shared.patch(CLUSTER_POLICIES, POLICY, {"spec": {"devicePlugin": {"config": {"name": "gone"}}}})
    shared.kubectl("scale", "--namespace", shared.namespace, "deployment/aliquot-controller", "--replicas=0")
    wait_until_equal(said, [[True, True, True, False]] * 2, "the config and the controller")
