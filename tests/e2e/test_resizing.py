"""Memory limits and `aliquot resize`, with real kubelets."""

import pytest

from aliquot.api.memory_limits import LIMIT_ANNOTATION
from aliquot.kube.kinds import PODS
from tests.e2e.cluster import VERSION
from tests.e2e.node_programs import gpus
from tests.e2e.swapping import assert_two_pods_swap_and_lose_nothing
from tests.e2e.test_fractional import REPORT, aliquot, cards, granted, reported, share
from tests.e2e.waiting import wait_for
from tests.e2e.workloads import container

__all__ = ["cards"]

HOLD = (
    "python3",
    "-c",
    "import time; from aliquot.gpu.cuda import CUDA\n"
    "cuda = CUDA(); cuda.open_context(); cuda.allocate(2 << 30)\n"
    "print('holding', flush=True); time.sleep(999)",
)


def resize(pods, name, *flags):
    return aliquot(pods.cluster, "resize", f"pod/{name}", "-n", pods.namespace, *flags)


def refusal(action, *arguments):
    with pytest.raises(AssertionError) as failure:
        action(*arguments)
    return str(failure.value).partition(" ended with ")[2]


def sizes_seen_by(pods, name):
    return pods.exec(name, "nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits").split()


def test_two_pods_that_do_not_fit_together_swap(cluster, pods, cards):
    uuid = gpus(cluster, "node-1")[0]["uuid"]
    assert_two_pods_swap_and_lose_nothing(pods, "node-1", uuid, cards[uuid])


def test_a_pod_shrinks_and_another_fills_the_room(pods, cards):
    """Each fills its card, so the kubelet's totals have to grow for the third."""
    for name in ("first", "second"):
        pods.create(name, HOLD, share(14000), node="node-1")
    wait_for(lambda: pods.wait("first") and pods.logs("first"), "the first pod to hold its memory")
    pods.wait("second")
    pods.create("waiting", REPORT, share(10000), node="node-1")

    assert "which is more than 1 GiB" in refusal(resize, pods, "first", "--memory=1Gi")
    assert "has room for 14912 MiB" in refusal(resize, pods, "first", "--memory=15Gi")
    ((uuid, mib),) = granted(pods.get("first"))
    assert (mib, pods.get("waiting")["spec"].get("nodeName")) == (14000, None)

    assert "now has 4 GiB, 20% compute and high" in resize(
        pods, "first", "--memory=4Gi", "--compute=20", "--priority=high"
    )
    assert sizes_seen_by(pods, "first") == ["4096"]
    pods.wait("waiting")
    assert reported(pods, "waiting") == [(uuid, 10000)]


def test_a_memory_limit_brings_host_memory_and_only_a_resize_changes_it(cluster, pods, cards):
    main = container(command=REPORT, limits=share(2000) | {"memory": "100Mi"})
    pods.create("elastic", annotations={LIMIT_ANNOTATION: "2500"}, containers=[main])

    def host_memory():
        return pods.wait("elastic")["spec"]["containers"][0]["resources"]["limits"]["memory"]

    assert (host_memory(), reported(pods, "elastic")[0][1]) == ("856Mi", 2500)
    annotate = ("annotate", "--overwrite", "-n", pods.namespace, "pod", "elastic")
    assert "aliquot resize" in refusal(cluster.kubectl, *annotate, f"{LIMIT_ANNOTATION}=9000")
    cluster.kubectl(
        "create", "rolebinding", "editor", "-n", pods.namespace, "--clusterrole=edit", "--user=editor"
    )
    can_edit = ("auth", "can-i", "patch", "pods", "-n", pods.namespace, "--as=editor")
    wait_for(lambda: cluster.kubectl(*can_edit, check=False).returncode == 0, "the right to edit")
    assert "aliquot-resize" in refusal(cluster.kubectl, *annotate, "aliquot.dev/resize={}", "--as=editor")

    more_to_swap = (pods, "elastic", "--memory=1900Mi", "--memory-limit=2600Mi")
    if VERSION < (1, 33):
        assert "needs Kubernetes 1.33" in refusal(resize, *more_to_swap)
        return
    assert "1900 MiB, a limit of 2600 MiB" in resize(*more_to_swap)
    assert (host_memory(), sizes_seen_by(pods, "elastic")) == ("1056Mi", ["2600"])
    assert granted(cluster.get(PODS, "elastic", pods.namespace))[0][1] == 1900
    assert "Node didn't have enough" in refusal(resize, pods, "elastic", "--memory-limit=900Gi")
    assert (host_memory(), sizes_seen_by(pods, "elastic")) == ("1056Mi", ["2600"])
