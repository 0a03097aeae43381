"""The manual's commands for Kubernetes work as they are written, from the install to the uninstall."""

import pytest

from aliquot.kube.kinds import PODS
from tests.e2e.cluster import Cluster
from tests.e2e.examples import type_commands
from tests.e2e.waiting import wait_until_equal
from tests.e2e.workloads import container
from tests.manual import Place, blocks_by_page

PAGES = blocks_by_page(Place.CLUSTER)
# The other pages leave the node fractional, as the quick start made it.
LAST = ["tasks/mps.md", "tasks/time-slicing.md", "tasks/mig.md", "tasks/install-the-chart.md"]
# The development cluster has no registry, and its images are already on the nodes.
REGISTRY, LOADED_IMAGES = "--set image.registry=registry.example.com", "--values dev/values.yaml"


@pytest.fixture(scope="module")
def cluster():
    with Cluster.started("manual", "up", GPUS="2xA100", CHART="no", NODE_STATUS_PERIOD="300ms") as started:
        yield started


def create_a_pod_that_waits(cluster):
    """Earlier pages have taken the node's GPUs away, and do not wait for their return."""
    wait_until_equal(lambda: cluster.settled_count("node-1"), 20, "the node to be fractional again")
    metadata = {"name": "my-pod", "namespace": "default", "annotations": {"nvidia.com/use-gputype": "H200"}}
    containers = [container(limits={"nvidia.com/gpumem": 3000})]
    cluster.create(PODS, {"metadata": metadata, "spec": {"containers": containers}})


@pytest.mark.parametrize("page", [page for page in PAGES if page not in LAST] + LAST)
def test_a_pages_commands(cluster, page):
    if page == "tasks/troubleshoot.md":
        create_a_pod_that_waits(cluster)
    for block in PAGES[page]:
        block.check(type_commands(cluster, block.script.replace(REGISTRY, LOADED_IMAGES)))
