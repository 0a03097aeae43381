"""The OLM bundle, checked without OLM. It needs the cluster for its helm and its API server's opinion."""

import json

import pytest
import yaml

from aliquot import __version__
from aliquot.controller.olm.contents import ANY_NAMESPACE, NODE_POD, kind_of, objects_for
from deploy import bundle, release

REGISTRY, DIGEST = "registry.example.com/gpu", "sha256:" + "1" * 64
IMAGE = f"{REGISTRY}/aliquot@{DIGEST}"
RETRIES = "--pod-max-in-unschedulable-pods-duration=30s"
SYNCHRONOUS = "--feature-gates=SchedulerAsyncPreemption=false"


@pytest.fixture(scope="module")
def chart(cluster, tmp_path_factory):
    release.write_chart(folder := tmp_path_factory.mktemp("release") / "chart", REGISTRY)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(cluster.state / "run/tools/conda/bin"), prepend=":")
        yield folder


@pytest.fixture(scope="module")
def objects(chart):
    return bundle.manifests(chart, [f"--set=image.digest={DIGEST}"])


def installed(objects, openshift=False, **environment):
    return objects_for(objects[1]["data"]["contents.json"], "gpus", "v1.33.5+a1b2", openshift, environment)


def containers(objects):
    pods = [obj["spec"]["template"] for obj in objects if obj["kind"] in ("Deployment", "DaemonSet")]
    pods += [json.loads(obj["data"]["pod"]) for obj in objects if obj["metadata"]["name"] == NODE_POD]
    return {each["name"]: each for pod in pods for each in pod["spec"]["containers"]}


def test_the_bundle_has_only_what_olm_installs_and_its_catalog_names_it(cluster, objects, tmp_path):
    bundle.write_bundle(tmp_path, objects)
    written = [yaml.safe_load(file.read_text()) for file in sorted(tmp_path.glob("manifests/*"))]
    contents, csv, *crds = written
    assert [contents["kind"], csv["kind"]] == ["ConfigMap", "ClusterServiceVersion"]
    owned = csv["spec"]["customresourcedefinitions"]["owned"]
    assert [crd["metadata"]["name"] for crd in crds] == [each["name"] for each in owned]
    assert len(json.dumps(written)) < 1 << 20  # OLM unpacks a bundle into one ConfigMap.

    (operator,) = csv["spec"]["install"]["spec"]["deployments"]
    pod = operator["spec"]["template"]["spec"]
    assert pod["volumes"][0]["configMap"]["name"] == contents["metadata"]["name"]
    assert pod["containers"][0]["image"] == IMAGE
    deployment = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "operator"}}
    cluster.kubectl(
        "create", "--dry-run=server", "-f-", stdin=json.dumps(deployment | {"spec": operator["spec"]})
    )
    cluster.dev("connect", *pod["containers"][0]["command"][:2], "--help")

    package, channel, entry = bundle.catalog(csv, "the-bundle")
    assert package["defaultChannel"] == channel["name"]
    assert channel["entries"][0]["name"] == entry["name"] == f"aliquot.v{__version__}"
    assert {each["image"] for each in entry["relatedImages"]} == {"the-bundle", IMAGE}


def test_one_rendering_serves_every_version_of_kubernetes_but_for_the_schedulers_flags(chart, objects):
    oldest = bundle.render(
        chart, [f"--set=image.digest={DIGEST}"], False, "v" + objects[0]["spec"]["minKubeVersion"]
    )
    containers(oldest)["scheduler"]["command"].remove(RETRIES)
    assert oldest == json.loads(objects[1]["data"]["contents.json"])["kubernetes"]


@pytest.mark.parametrize(
    ("version", "tag", "flags"),
    [
        ("v1.32.4", "", [RETRIES]),
        ("v1.33.0-eks-1a2b3c", "", [RETRIES, SYNCHRONOUS]),
        ("v1.36.1", "", [RETRIES, SYNCHRONOUS]),
        ("v1.37.0", "", []),
        ("v1.34.3", "v1.31.4", [RETRIES]),
        ("v1.34.3", "mirrored", [RETRIES, SYNCHRONOUS]),
    ],
)
def test_chart_and_operator_give_a_scheduler_only_the_flags_that_it_has(chart, objects, version, tag, flags):
    by_helm = bundle.render(chart, [f"--set=scheduler.image.tag={tag}"], False, version)
    settings = {"ALIQUOT_SCHEDULER_IMAGE": tag and f"mirror:5000/kube-scheduler:{tag}"}
    by_operator = objects_for(objects[1]["data"]["contents.json"], "gpus", version, False, settings)
    for made in (by_helm, by_operator):
        assert containers(made)["scheduler"]["command"][3:] == flags


@pytest.mark.parametrize("openshift", [False, True])
def test_the_operator_fits_the_chart_to_its_cluster_and_confines_agents_before_they_start(objects, openshift):
    made = installed(objects, openshift)
    assert ANY_NAMESPACE not in json.dumps(made)
    assert {obj["metadata"]["namespace"] for obj in made if kind_of(obj).namespaced} == {"gpus"}
    order = [(obj["kind"], obj["metadata"]["name"]) for obj in made]
    assert order[0] == ("ConfigMap", NODE_POD)
    agents = order.index(("DaemonSet", "aliquot-agent"))
    assert order.index(("ValidatingAdmissionPolicyBinding", "aliquot-agent")) < agents
    images = {each["image"] for each in containers(made).values()}
    assert images == {IMAGE, "registry.k8s.io/kube-scheduler:v1.33.5"}
    assert ("spc_t" in json.dumps(made)) == openshift


def test_a_subscriptions_variables_replace_the_charts(objects):
    settings = {"ALIQUOT_KUBELET_DIR": "/data/$(HOME)", "ALIQUOT_SCHEDULER_IMAGE": "mirror/scheduler:1"}
    made = containers(installed(objects, NODE_NAME="not-a-setting", **settings))
    for name in ("agent", "uninstall"):
        assert {"name": "ALIQUOT_KUBELET_DIR", "value": "/data/$$(HOME)"} in made[name]["env"]
    assert made["scheduler"]["image"] == "mirror/scheduler:1"
    assert "not-a-setting" not in json.dumps(made)
