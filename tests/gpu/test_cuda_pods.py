"""The agent finds a real card, and real CUDA programs run through our CDI spec."""

import site
import subprocess
from contextlib import nullcontext
from pathlib import Path

import pytest

from tests.e2e.waiting import wait_for
from tests.e2e.workloads import RESTRICTED, VECTOR_ADD, Pods, container
from tests.gpu.shares import NODE

HERE = Path(__file__).parent
CHECKS = ("machine-code", "ptx", "cublas", "nvidia-smi")
TIME_SLICED = "sharing: {timeSlicing: {resources: [{name: nvidia.com/gpu, replicas: 4}]}}"


@pytest.fixture(scope="module")
def programs(cluster):
    """A folder of programs for the pods. One has only machine code and one only PTX, which needs the JIT."""
    folder = cluster.state / "run/programs"
    folder.mkdir(exist_ok=True)
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    level = (
        subprocess.run(query, check=True, capture_output=True, text=True).stdout.split()[0].replace(".", "")
    )
    targets = {
        "machine-code": f"arch=compute_{level},code=sm_{level}",
        "ptx": "arch=compute_75,code=compute_75",
    }
    builds = [
        subprocess.Popen(["nvcc", "-gencode", target, HERE / "vector_add.cu", "-o", folder / name])
        for name, target in targets.items()
    ]
    assert [build.wait() for build in builds] == [0, 0]
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    return folder


def find_cublas():
    folders = [*(Path(folder, "nvidia") for folder in site.getsitepackages()), Path("/usr/local/cuda/lib64")]
    return next((path.resolve() for folder in folders for path in folder.rglob("libcublas.so.[0-9]*")), None)


@pytest.fixture(scope="module", params=["whole", "time-sliced"])
def finished(request, cluster, programs, host_gpus):
    """Runs every check as a pod without root: in turn on a whole GPU, side by side on a time-sliced one."""
    cublas = find_cublas() or Path("/nonexistent/libcublas.so")
    commands = {
        "machine-code": ["/programs/machine-code"],
        "ptx": ["/programs/ptx"],
        "cublas": ["python3", "-c", (HERE / "matrix_product.py").read_text(), f"/cublas/{cublas.name}"],
        "nvidia-smi": ["sh", "-c", "nvidia-smi && nvidia-smi -L"],
    }
    folders = {"programs": programs, "cublas": cublas.parent if cublas.exists() else programs}
    volumes = [{"name": name, "hostPath": {"path": str(path)}} for name, path in folders.items()]
    mounts = [{"name": name, "mountPath": f"/{name}", "readOnly": True} for name in folders]
    env = [{"name": "LD_LIBRARY_PATH", "value": "/cublas"}]
    sliced = request.param == "time-sliced"
    with cluster.configured({NODE: TIME_SLICED}) if sliced else nullcontext(), Pods(cluster) as pods:
        cluster.wait_offering(NODE, len(host_gpus) * (4 if sliced else 1))
        for name, command in commands.items():
            main = container(command=command, securityContext=RESTRICTED, volumeMounts=mounts, env=env)
            pods.create(name, containers=[main], volumes=volumes)

        def phases():
            return {pod["metadata"]["name"]: pod["status"]["phase"] for pod in pods.all()}

        wait_for(lambda: set(phases().values()) <= {"Succeeded", "Failed"}, "the pods to end", timeout=60)
        return {name: (phase, pods.logs(name)) for name, phase in phases().items()}


def test_the_agent_finds_the_card(cluster, host_gpus):
    wait_for(lambda: cluster.gpu_node(NODE)["ready"], "the node to be ready", timeout=20)
    status, labels = cluster.gpu_node(NODE), cluster.labels(NODE)
    print(status, labels, sep="\n")
    for gpu, (uuid, name, total) in zip(status["gpus"], host_gpus, strict=True):
        assert (gpu["uuid"], gpu["model"], gpu["healthy"]) == (uuid, name, True)
        # What can be granted leaves out what the driver keeps for itself.
        assert 0.95 * total < gpu["memoryMiB"] <= total
    assert labels["nvidia.com/gpu.memory"] == str(host_gpus[0][2])
    assert labels["nvidia.com/gpu.product"] == host_gpus[0][1].replace(" ", "-")
    assert labels["feature.node.kubernetes.io/pci-10de.present"] == "true"


@pytest.mark.parametrize("check", CHECKS)
def test_a_pod_passes(finished, host_gpus, check):
    phase, output = finished[check]
    print(output)
    assert phase == "Succeeded", output
    assert any(uuid in output for uuid, *_ in host_gpus) if check == "nvidia-smi" else "Test PASSED" in output


def test_the_driver_reaches_only_pods_that_ask(pods):
    pods.create("example", VECTOR_ADD)
    pods.create("cache", ["ldconfig", "-p"])
    listing = pods.run("no-request", ["sh", "-c", "ls /dev /usr/bin /usr/lib/*/; ldconfig -p"], limits=None)
    assert "libc.so.6" in listing
    assert "nvidia" not in listing and "libcuda" not in listing
    assert "Test PASSED" in pods.output("example")
    assert "libcuda.so.1" in pods.output("cache")
