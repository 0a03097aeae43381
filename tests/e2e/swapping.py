"""Two pods that do not fit together, on a simulated card or a real one."""

from aliquot.api.memory_limits import LIMIT_ANNOTATION
from tests.e2e.waiting import wait_for
from tests.e2e.workloads import container

BOOKED, LIMIT = 640, 1100
NAMES = ("one", "other")
# Fills its limit with marked blocks. Each round checks the marks of the last and writes new ones.
MARKING = """
import itertools, time
from aliquot.gpu.cuda import CUDA
cuda = CUDA()
cuda.open_context()
blocks = [cuda.allocate(32 << 20) for _ in range((cuda.memory_info()[0] >> 25) - 1)]
def mark(block, round):
    return f"{block:24}{round:8}".encode()
for round in itertools.count():
    intact = not round or all(cuda.read(block, 32) == mark(block, round - 1) for block in blocks)
    for block in blocks:
        cuda.write(block, mark(block, round))
    print("intact" if intact else "damaged")
    time.sleep(1)
"""


def assert_two_pods_swap_and_lose_nothing(pods, node, uuid, card_mib):
    """A third pod books so much of the card that only one of the two can be whole."""
    on_the_card = {"nvidia.com/use-gpuuuid": uuid}
    pods.create("ballast", limits={"nvidia.com/gpumem": card_mib - BOOKED - LIMIT}, annotations=on_the_card)
    for name in NAMES:
        limits = {"nvidia.com/gpumem": BOOKED, "memory": "800Mi"}
        main = container(command=("python3", "-uc", MARKING), limits=limits)
        pods.create(name, containers=[main], annotations=on_the_card | {LIMIT_ANNOTATION: str(LIMIT)})
    for name in ("ballast", *NAMES):
        pods.wait(name)

    def fewest_swaps():
        swaps = pods.cluster.metric("aliquot_tenant_swaps_total", "pod", "agent", node)
        return min(swaps.get(name, 0) for name in NAMES)

    wait_for(lambda: fewest_swaps() >= 3, "each pod to come back from the host three times")
    for name in NAMES:
        rounds = wait_for(lambda name=name: pods.logs(name).split(), f"the first round of {name}")
        assert set(rounds) == {"intact"}
        assert pods.get(name)["status"]["phase"] == "Running"
