"""Pods that share a real card are each held to their own memory and cores."""

import re
import time

import pytest

from tests.e2e.node_programs import FILL_AND_HOLD, gpus
from tests.e2e.swapping import assert_two_pods_swap_and_lose_nothing
from tests.e2e.workloads import container
from tests.gpu.shares import NODE, assert_refused_at, fractional

# Both pods work from the same moment on the host's clock, so that each has a busy neighbour throughout.
SPIN = """
import sys, time
from aliquot.gpu.cuda import CUDA
from aliquot.gpu.kernels import PTX
cuda = CUDA()
cuda.open_context()
spin, start = cuda.function(cuda.load_module(PTX), "spin"), float(sys.argv[1])
print("late by", time.time() - start)
time.sleep(max(start - 1 - time.time(), 0))
kernels = 0
while (now := time.time()) < start + 6:
    for _ in range(5):
        cuda.launch(spin, 2_000_000)
    cuda.synchronize()
    kernels += 5 * (start < now < start + 5)
print("percent", kernels * 0.002 / 5 * 100)
"""


@pytest.fixture(scope="module")
def one_card(cluster, host_gpus):
    """The annotations that keep pods on the first card of a node that has been made fractional."""
    with fractional(cluster):
        yield {"nvidia.com/use-gpuuuid": host_gpus[0][0]}


def test_two_pods_are_each_refused_at_their_own_limit(one_card, pods):
    for gib in (4, 8):
        pods.create(f"gib-{gib}", FILL_AND_HOLD, {"nvidia.com/gpumem": f"{gib}Gi"}, annotations=one_card)
    for gib in (4, 8):
        assert_refused_at(pods, f"gib-{gib}", gib)


def test_two_pods_that_do_not_fit_together_swap(one_card, cluster, pods):
    card = gpus(cluster, NODE)[0]
    assert_two_pods_swap_and_lose_nothing(pods, NODE, card["uuid"], card["memoryMiB"])
    for metric in ("aliquot_tenant_swaps_total", "aliquot_tenant_swap_wait_seconds_total"):
        print(metric, cluster.metric(metric, "pod", "agent", NODE))


def test_two_pods_get_their_own_part_of_the_time(one_card, pods):
    command = ("python3", "-c", SPIN, str(time.time() + 7))
    force = [{"name": "GPU_CORE_UTILIZATION_POLICY", "value": "force"}]
    for cores in (25, 50):
        main = container(
            command=command, limits={"nvidia.com/gpumem": 2000, "nvidia.com/gpucores": cores}, env=force
        )
        pods.create(f"cores-{cores}", containers=[main], annotations=one_card)
    outputs = {cores: pods.output(f"cores-{cores}") for cores in (25, 50)}
    print(outputs)
    for cores, output in outputs.items():
        assert float(re.search(r"late by (\S+)", output)[1]) < 0, "the pod started too late to be measured"
        assert float(re.search(r"percent (\S+)", output)[1]) == pytest.approx(cores, abs=3)
