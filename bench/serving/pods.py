"""Measure four small servers as the pods of one overlap group, beside the same four under plain MPS.

Then delete two of the pods amid large matmuls, while the others serve.

Needs a packed development cluster with GPUS=host. Its image has this machine's Python, so the pods can
borrow this machine's PyTorch.
"""

import argparse
import importlib.util
import itertools
import json
import shutil
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import fmean

from aliquot.api.overlap import OVERLAP_ANNOTATION
from aliquot.kube.kinds import PODS
from bench.limiter.report import _table
from bench.limiter.systems import MPS, SCRATCH, Aliquot, Bare
from bench.serving import overlap
from bench.serving.cases import Tenant, load
from tests.e2e.cluster import REPO, Cluster
from tests.e2e.node_programs import IS_MPS_CLIENT, gpus
from tests.e2e.workloads import Pods, container
from tests.gpu.shares import NODE, fractional

ANNOTATIONS = {OVERLAP_ANNOTATION: "servers"}
LIMITS = {"nvidia.com/gpumem": "8Gi", "nvidia.com/gpucores": 25}
"""A pod bursts by default."""
NAMES = [f"server-{number}" for number in range(4)]
DELETED = NAMES[2:]
GRACE_SECONDS = 3


class InPods(Bare):
    """Starts each tenant in the next of the pods."""

    name = Aliquot.name

    def __init__(self, pods, *variables, names=NAMES):
        self.namespace, self.names, self.variables = pods.namespace, itertools.cycle(names), variables

    def prefix(self, share, card):
        enter = ["kubectl", "exec", "--stdin", "--namespace", self.namespace, next(self.names), "--"]
        # The path of our own Python follows. It becomes $0, and the image's runs in its place.
        python = ["sh", "-c", 'exec python3 "$@"']
        return [REPO / "dev/cluster", "connect", *enter, "env", *self.variables, *python]


class FourPods(overlap.Four):
    """The card has no room to book four more pods, so the servers with fewer threads are in the same four."""

    def __init__(self, pods):
        self.pods = pods
        super().__init__(InPods(pods))

    def start(self):
        ways = (self.system, InPods(self.pods, "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=25"))
        return [Tenant(way, overlap.SMALL) for way in ways for _ in NAMES]


def create(pods, uuid, packages, libraries):
    same_paths = filter(None, [REPO, packages, sys.pycache_prefix])
    elsewhere = {f"/libraries/{number}": folder for number, folder in enumerate(libraries)}
    folders = {str(folder): folder for folder in same_paths} | elsewhere
    volumes, mounts = [], []
    for number, (inside, folder) in enumerate(folders.items()):
        volumes.append({"name": f"host-{number}", "hostPath": {"path": str(folder)}})
        mounts.append({"name": f"host-{number}", "mountPath": inside, "readOnly": True})
    variables = {
        "PYTHONPATH": f"{REPO}:{packages}",
        "PYTHONPYCACHEPREFIX": sys.pycache_prefix,
        "LD_LIBRARY_PATH": ":".join(elsewhere),
        "OMP_NUM_THREADS": "1",
    }
    env = [{"name": name, "value": value} for name, value in variables.items() if value]
    main = container(limits=LIMITS, volumeMounts=mounts, env=env)
    annotations = ANNOTATIONS | {"nvidia.com/use-gpuuuid": uuid}
    for name in NAMES:
        pods.create(name, containers=[main], volumes=volumes, annotations=annotations)


def check_membership(pods):
    """Outside MPS or the limiter, the figures would be of something else."""
    assert pods.exec(NAMES[0], *IS_MPS_CLIENT) == "1\n", "the pods are not clients of MPS"
    charged = pods.cluster.metric("aliquot_tenant_gpu_seconds_total", "pod", "agent", NODE)
    print(f"GPU seconds charged: {charged}", file=sys.stderr)
    assert all(charged.get(name) for name in NAMES), "the limiter has not timed every pod"


def end_with(stack, tenants):
    for tenant in tenants:
        stack.enter_context(tenant)
        # Killing kubectl would not end a process in a pod.
        stack.callback(tenant.process.stdin.close)


def count_harmless_deletions(pods, victims, servers):
    """A pod's first process ignores SIGTERM, so the kubelet kills it."""
    for count, (name, victim) in enumerate(zip(DELETED, victims, strict=True)):
        delete = partial(pods.cluster.delete, PODS, name, pods.namespace, gracePeriodSeconds=GRACE_SECONDS)
        _, harmless = overlap.end_amid_work(delete, victim, servers, GRACE_SECONDS + 2)
        if not harmless:
            return count
    return len(DELETED)


def measure(pods, seconds):
    """All processes start side by side, and idle while others are timed."""
    with MPS().running(), ExitStack() as stack:
        plain = overlap.Four(MPS())
        end_with(stack, plain.tenants)
        for name in NAMES:
            pods.wait(name)
        ours = FourPods(pods)
        victims = [Tenant(InPods(pods, names=[name]), overlap.LARGE) for name in DELETED]
        end_with(stack, [*ours.tenants, *victims])
        for tenant in (everyone := [*plain.tenants, *ours.tenants, *victims]):
            tenant.receive(300)
        load(*everyone)
        # The first window of a new group includes its members' spells alone, in which they time their work.
        for case in (plain, ours):
            case.measure(0.1)
        runs = {}
        for case in (ours, plain, plain, ours):
            runs.setdefault(case.system.name, []).append(case.measure(seconds))
        print(runs, file=sys.stderr)
        check_membership(pods)
        means = {
            system: {way: fmean(run[way] for run in each) for way in each[0]} for system, each in runs.items()
        }
        harmless = count_harmless_deletions(pods, victims, ours.tenants[:2])
        return {"overlap-four": means, "harmless deletions": harmless}


def main():
    parser = argparse.ArgumentParser(prog="dev/cluster connect python3 -m bench.serving.pods")
    parser.description = __doc__
    parser.add_argument("--seconds", type=float, default=4, help="how long each window lasts")
    parser.add_argument(
        "--libraries",
        type=Path,
        nargs="*",
        default=[],
        metavar="DIR",
        help="folders of shared libraries that PyTorch needs and does not bring",
    )
    parser.add_argument("--output", type=Path, default=Path("build/pods.json"))
    options, cluster = parser.parse_args(), Cluster()
    if not cluster.is_up or cluster.gpus != {NODE: "host"}:
        parser.error("No cluster has this machine's GPU. Start one with GPUS=host dev/cluster up.")
    torch = importlib.util.find_spec("torch") or parser.error(f"Install PyTorch for {sys.executable}.")

    options.output.parent.mkdir(parents=True, exist_ok=True)
    SCRATCH.mkdir()
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, SCRATCH)
        stack.enter_context(fractional(cluster))
        pods, card = stack.enter_context(Pods(cluster)), gpus(cluster, NODE)[0]
        create(pods, card["uuid"], Path(torch.origin).parents[1], options.libraries)
        results = {"gpu": card["model"], **measure(pods, options.seconds)}
        options.output.write_text(json.dumps(results))
        print(f"{results['gpu']}, as pods")
        targets = dict(overlap.report(results))
        targets["a deleted pod ends no other member"] = results["harmless deletions"] == len(DELETED)
        _table("Target", {name: {"met": "yes" if met else "NO"} for name, met in targets.items()})
    return not all(targets.values())


if __name__ == "__main__":
    sys.exit(main())
