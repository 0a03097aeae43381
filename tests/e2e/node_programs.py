"""What the tests of the node's side run in pods and on nodes."""

import json
import os
import subprocess
from contextlib import contextmanager

from aliquot.kube.kinds import EVENTS
from tests.e2e.cluster import REPO
from tests.e2e.waiting import wait_for

_OPEN = """
import json, time
from aliquot.gpu.cuda import CUDA, CUDAError
cuda = CUDA()
cuda.open_context()
"""

DESCRIBE = (
    "python3",
    "-c",
    _OPEN
    + """
taken = 0
try:
    while True:
        cuda.allocate(64 << 20)
        taken += 64
except CUDAError:
    pass
print(json.dumps({
    "gpus": [cuda.device_uuid(index) for index in range(cuda.device_count())],
    "total": cuda.memory_info()[1] >> 20,
    "taken": taken,
    "limiter": "libaliquot" in open("/proc/self/maps").read(),
}))
""",
)
"""Takes memory until it is refused, and prints what it got, in MiB."""
FILL_AND_HOLD = ("python3", "-u", "-c", DESCRIBE[2] + "time.sleep(600)")
IS_MPS_CLIENT = (
    "python3",
    "-c",
    "from aliquot.gpu.cuda import CUDA\nprint(CUDA().get('cuDeviceGetAttribute', 133, 0))",
)


def holding(mib):
    return (
        "python3",
        "-c",
        _OPEN + f"cuda.allocate({mib} << 20)\nprint('held', flush=True)\ntime.sleep(600)",
    )


def described(output):
    """What DESCRIBE printed, among the limiter's line about the refusal."""
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))


def filled(pods, name):
    """Waits for what FILL_AND_HOLD prints."""
    wait_for(lambda: "taken" in pods.logs(name), f"{name} to be refused")
    return described(pods.logs(name))


def describe(pods, name, **options):
    """Runs DESCRIBE in a running pod, with an emptied environment."""
    return described(pods.exec(name, "env", "-i", "/opt/aliquot/bin/python3", *DESCRIBE[1:], **options))


@contextmanager
def running_on(cluster, node, command):
    """Runs a command on the node itself for as long as the block lasts."""
    until_closed = (
        "import subprocess, sys\nwith subprocess.Popen(sys.argv[1:]) as p: sys.stdin.read(); p.kill()"
    )
    environment = {**os.environ, "STATE": str(cluster.state), "NODE": node}
    wrapped = [REPO / "dev/cluster", "exec", "python3", "-c", until_closed, *command]
    with subprocess.Popen(wrapped, stdin=subprocess.PIPE, env=environment):
        yield


def fault(cluster, node, what):
    cluster.on(node, "aliquot", "sim", "--root", "/", "--fault", what)


def gpus(cluster, node):
    return cluster.gpu_node(node)["gpus"]


def event(cluster, about, reason, containing=""):
    """Waits for an event about the object of that name, and returns its message."""

    def message():
        found = cluster.list(EVENTS, fields=f"involvedObject.name={about},reason={reason}")
        return next((each["message"] for each in found if containing in each["message"]), None)

    return wait_for(message, f"the event {reason} about {about}")
