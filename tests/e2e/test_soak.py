"""Running tenants through faults and through an upgrade, on a cluster that offers every mode."""

import hashlib
import os
from pathlib import Path

import pytest

from aliquot.core.libraries import LIMITER
from aliquot.limiter.state import CONTAINER_LIBRARY
from tests.e2e.soak.modes import FRACTIONAL, mixed_cluster
from tests.e2e.soak.run import Soak
from tests.e2e.waiting import wait_for
from tests.e2e.workloads import Pods

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def cluster():
    with mixed_cluster() as started:
        yield started


@pytest.fixture(scope="module")
def soak(cluster):
    """Set ALIQUOT_SOAK_SEED for another order of pods and faults."""
    return Soak(Pods(cluster), int(os.environ.get("ALIQUOT_SOAK_SEED", "1")))


def test_nothing_is_overbooked_misgranted_harmed_or_leaked_by_one_fault_after_another(cluster, soak):
    for fault in soak.shuffled():
        soak.suffer(fault)
    soak.settle()
    soak.check_nothing_is_harmed_or_left()


def test_nor_by_kills_while_fractional_pods_come_and_go(soak):
    for fault in soak.shuffled(["agent killed", "controller killed", "kubelet killed"] * 2):
        soak.suffer(fault, FRACTIONAL.node)
    soak.settle()
    soak.check_nothing_is_harmed_or_left()


def test_an_upgrade_harms_no_tenant_and_two_limiters_share_a_card(cluster, soak, tmp_path):
    tenants, old = soak.tenants, soak.witnesses[0]

    def limiter_of(name):
        """As its process has it mapped."""
        assert f" {CONTAINER_LIBRARY}\n" in tenants.pods.exec(name, "cat", "/proc/1/maps")
        return tenants.pods.exec(name, "sha256sum", CONTAINER_LIBRARY).split()[0]

    old_limiter = limiter_of(old)
    find = ("python3", "-c", "from aliquot.core.libraries import LIMITER; print(LIMITER)")
    new_limiter = tmp_path / Path(tenants.pods.exec(old, *find).strip()).relative_to("/")
    new_limiter.parent.mkdir(parents=True)
    new_limiter.write_bytes(LIMITER.read_bytes() + b"the next release")
    cluster.dev("image", "localhost/aliquot:next", tmp_path, FROM="aliquot")

    cluster.dev("chart", "--reuse-values", "--set=image.tag=next")
    for workload in ("daemonset/aliquot-agent", "deployment/aliquot-controller"):
        cluster.kubectl("rollout", "status", "--namespace", cluster.namespace, "--timeout=3m", workload)
    soak.settle()

    card = tenants.gpu_of(old)
    rest = tenants.cards[card] - tenants.reports[old]["total"]
    new = tenants.start(FRACTIONAL, rest, annotations={"nvidia.com/use-gpuuuid": card})
    assert limiter_of(new) == hashlib.sha256(new_limiter.read_bytes()).hexdigest() != old_limiter
    assert limiter_of(old) == old_limiter
    agent = cluster.ready_pod("agent", FRACTIONAL.node)["metadata"]["name"]
    top = ("exec", "--namespace", cluster.namespace, agent, "--", "aliquot", "top", "--json")
    wait_for(lambda: all(f"{name}/main" in cluster.kubectl(*top) for name in (old, new)), "both in top")
    tenants.delete(new)
    soak.check_nothing_is_harmed_or_left()
