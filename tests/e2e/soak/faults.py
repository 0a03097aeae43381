"""What goes wrong in the soak. Each fault lasts for its block, though a killed daemon is back by itself."""

from contextlib import contextmanager, suppress

from tests.e2e.node_programs import fault, gpus
from tests.e2e.soak.modes import STATE_FOLDER
from tests.e2e.waiting import wait_for


def wait_for_api_server(cluster):
    wait_for(lambda: cluster.call("GET", "/readyz"), "the API server")


def killed(daemon):
    @contextmanager
    def kill(cluster, node, _):
        with suppress(AssertionError):  # it is still down from the last time
            cluster.kill(daemon, node)
        yield
        wait_for_api_server(cluster)

    return kill


@contextmanager
def watches_expire(cluster, node, _):
    """A new API server has no history, so an agent that slept through the changes has to list again."""
    with cluster.agent_asleep(node):
        yield
        cluster.kill("apiserver")
        wait_for_api_server(cluster)


@contextmanager
def gpu_drops_off(cluster, node, spared):
    """Programs on a lost GPU die, so it is never one of the `spared`."""
    node, lost = next(
        (each, gpu)
        for each in (node, *cluster.gpus)
        for gpu in gpus(cluster, each)
        if gpu["uuid"] not in spared and "migIndex" not in gpu and not gpu.get("migEnabled")
    )
    fault(cluster, node, f"lost:{lost['index']}")
    try:
        yield
        wait_for(
            lambda: any(gpu["uuid"] == lost["uuid"] and not gpu["healthy"] for gpu in gpus(cluster, node)),
            "the lost GPU to be noticed",
        )
    finally:
        fault(cluster, node, "none")


@contextmanager
def state_folder_fills(cluster, node, _):
    """The agent's own files, and the file system of 256 MiB that it mounts for tenants."""
    fillers = [f"{STATE_FOLDER}/filler", f"{STATE_FOLDER}/pods/filler"]
    for filler in fillers:
        filling = cluster.on(node, "dd", "if=/dev/zero", f"of={filler}", "bs=4k", "count=70000", check=False)
        assert "No space left" in filling.stderr, filling.stderr
    try:
        yield
    finally:
        cluster.on(node, "rm", *fillers)


SPARING_OUR_PROCESSES = {
    "kubelet killed": killed("kubelet"),
    "containerd killed": killed("containerd"),
    "API server killed": killed("apiserver"),
    "watches expire": watches_expire,
    "GPU drops off": gpu_drops_off,
    "state folder fills": state_folder_fills,
}
RESTARTING_THE_API_SERVER = {"API server killed", "watches expire"}
FAULTS = {"agent killed": killed("agent"), "controller killed": killed("controller"), **SPARING_OUR_PROCESSES}
