"""The webhook's part in claims, with the stock scheduler and real kubelets."""

import json
import ssl

import httpx2
import pytest

from aliquot.controller.webhook.claims import DEVICE_CLASSES
from aliquot.kube.kinds import DEPLOYMENTS, MUTATING_WEBHOOKS, PODS, RESOURCE_CLAIMS, RESOURCE_QUOTAS
from aliquot.scheduler.settings import SchedulingSettings
from tests.claims import claim, claiming, request, result
from tests.e2e.cluster import Refused
from tests.e2e.dra import CLAIM_TEMPLATES, add_claim, by_claims, create_with_claim, user_of
from tests.e2e.waiting import wait_for, wait_until_equal
from tests.e2e.workloads import container

NODE = "node-1"
PRIVILEGED = {"securityContext": {"privileged": True}}


@pytest.fixture(scope="module", autouse=True)
def route(cluster):
    with by_claims(cluster, NODE):
        yield


def held_up(pods, name, words):
    def said():
        return any(
            words in each.get("message", "") for each in pods.get(name)["status"].get("conditions", ())
        )

    wait_for(said, f"{name} to wait for {words!r}")
    assert "nodeName" not in pods.get(name)["spec"]


def placed(pods):
    return {pod["metadata"]["name"] for pod in pods.all() if "nodeName" in pod["spec"]}


def set_quota(pods, **hard):
    limits = {f"limits.nvidia.com/{name}": str(amount) for name, amount in hard.items()}
    metadata = {"name": "gpus", "namespace": pods.namespace}
    pods.cluster.create(RESOURCE_QUOTAS, {"metadata": metadata, "spec": {"hard": limits}})
    pods.wait_for_quota({"nvidia.com/gpumem": 6000})


def test_a_privileged_container_gets_no_share_by_any_claim(cluster, pods):
    share = claim("share", request(memory="1Gi"), namespace=pods.namespace)
    cluster.create(RESOURCE_CLAIMS, share)
    cluster.create(CLAIM_TEMPLATES, share | {"spec": {"spec": share["spec"]}})
    root = user_of("share", name="root") | PRIVILEGED
    by_template = [{"name": "share", "resourceClaimTemplateName": "share"}]
    for spec in (
        claiming(root),
        claiming(root) | {"resourceClaims": by_template},
        claiming(user_of("share")) | {"initContainers": [root]},
    ):
        with pytest.raises(Refused, match="'root' is privileged"):
            pods.create("refused", **spec)

    # These come before their claim, which an ordinary pod then has allocated and prepared.
    pods.create("early", **claiming(user_of("later") | PRIVILEGED))
    pods.create("plain", **claiming(user_of("later")))
    add_claim(pods, "later", request(memory="1Gi"))
    pods.wait("plain")
    held_up(pods, "early", "'main' is privileged")

    def debug(**fields):
        shell = container("shell", limits=None, **fields) | {"resources": {}}
        patch = {"spec": {"ephemeralContainers": [shell]}}
        cluster.patch(PODS, "plain", patch, pods.namespace, "ephemeralcontainers")

    with pytest.raises(Refused, match="'shell' is privileged"):
        debug(**PRIVILEGED)
    debug()

    add_claim(pods, "whole", request())
    pods.create("whole", **claiming(user_of("whole") | PRIVILEGED))
    wait_until_equal(lambda: placed(pods), {"plain", "whole"}, "a whole card to go to a privileged container")


def test_a_burst_of_claims_stays_within_the_quota_and_the_rest_wait(cluster, pods):
    set_quota(pods, gpumem="5Gi", gpucores=50)
    create_with_claim(pods, "whole")
    create_with_claim(pods, "greedy", memory="1Gi", compute=60)
    held_up(pods, "whole", "exceeding resource quota: claim whole needs")
    held_up(pods, "greedy", "needs 60 of limits.nvidia.com/gpucores")
    pods.clear()

    names = {"a", "b", "c", "d"}
    for name in names:
        create_with_claim(pods, name, memory="2Gi")
    wait_for(lambda: len(placed(pods)) >= 2, "two claims to be allocated")
    first, second = placed(pods)
    for name in names - {first, second}:
        held_up(pods, name, "needs 2048 of limits.nvidia.com/gpumem, with 1024 of 5120 left")
    assert cluster.metric("hami_resource_quota_used", "quota_name", "controller")["nvidia.com/gpumem"] == 4096
    pods.delete(first)
    wait_until_equal(lambda: len(placed(pods)), 2, "a waiting claim to take the freed quota")


def test_mistakes_are_refused_when_they_are_made(cluster, pods):
    selector = {"cel": {"expression": "device.driver == 'gpu.nvidia.com'"}}
    cluster.create(DEVICE_CLASSES, {"metadata": {"name": pods.namespace}, "spec": {"selectors": [selector]}})
    try:
        for asked in (request(compute="0.25"), request(kind=pods.namespace, compute="250m")):
            with pytest.raises(Refused, match="for 25%, write 25"):
                add_claim(pods, "quarter", asked)
    finally:
        cluster.delete(DEVICE_CLASSES, pods.namespace)
    add_claim(pods, "another-drivers", request(kind="cpu.example.com", compute="250m"))
    for name in ("nvidia.com/gpuMem", "nvidia.com/gpumemory", "nvidia.com/gpucore", "nvida.com/gpumem"):
        with pytest.raises(Refused, match=r"write nvidia\.com/gpu(mem|cores)"):
            pods.create("slip", limits={name: 30})
    picky = pods.create("picky", annotations={"nvidia.com/use-gputype": "A10"})
    assert picky["spec"]["schedulerName"] == "aliquot-scheduler"
    held_up(pods, "picky", "no GPU of the wanted type")


def call(cluster, pod, path, body):
    unverified = ssl.create_default_context()
    unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
    url = f"https://{pod['status'].get('podIP')}:{SchedulingSettings().webhook_port}{path}"
    with cluster.network():
        return httpx2.post(url, content=body, verify=unverified, trust_env=False)


def path_of(cluster, hook):
    hooks = {each["name"]: each for each in cluster.get(MUTATING_WEBHOOKS, "aliquot-webhook")["webhooks"]}
    return hooks[f"{hook}.aliquot.dev"]["clientConfig"]["service"]["path"]


def test_only_the_api_server_is_told_a_quota(cluster, pods):
    set_quota(pods, gpumem=4321)
    limits = {"nvidia.com/gpumem": "5000"}
    with pytest.raises(Refused, match="4321"):
        pods.create("large", limits=limits)
    large = {"metadata": {"name": "large"}, "spec": {"containers": [container(limits=limits)]}}
    body = json.dumps({"request": {"uid": "u", "namespace": pods.namespace, "object": large}})
    controller = cluster.ready_pod("controller")
    assert "4321" in call(cluster, controller, path_of(cluster, "shares"), body).text
    for path in ("/", "/pods", "/shares", f"/shares/{'0' * 32}"):
        assert call(cluster, controller, path, body).status_code == 404


def test_every_replica_answers_from_the_leaders_count(cluster, pods):
    set_quota(pods, gpumem="3Gi")
    create_with_claim(pods, "first", memory="2Gi")
    wait_for(lambda: placed(pods), "the first claim to be allocated")
    before = add_claim(pods, "second", request(memory="2Gi"))
    allocation = {"devices": {"results": [result(pool=NODE, memory="2Gi", compute=0)]}}
    change = {"object": before | {"status": {"allocation": allocation}}, "oldObject": before}
    body = json.dumps({"request": {"uid": "u", "namespace": pods.namespace, **change}})

    def answers():
        found = []
        for pod in cluster.our_pods("controller"):
            try:
                reply = call(cluster, pod, path_of(cluster, "allocations"), body)
            except httpx2.TransportError:
                continue
            found.append(reply.json()["response"]["status"]["message"])
        return len(found) == 2 and found

    cluster.patch(DEPLOYMENTS, "aliquot-controller", {"spec": {"replicas": 2}}, cluster.namespace)
    try:
        wait_for(
            lambda: sum("podIP" in pod["status"] for pod in cluster.our_pods("controller")) == 2, "a replica"
        )
        for message in wait_for(answers, "both replicas to serve"):
            assert "with 1024 of 3072 left" in message
    finally:
        cluster.patch(DEPLOYMENTS, "aliquot-controller", {"spec": {"replicas": 1}}, cluster.namespace)
        wait_for(lambda: len(cluster.our_pods("controller")) == 1, "one replica")
        wait_for(lambda: cluster.metric("aliquot_scheduler_leading", "", "controller")[None], "it to lead")
