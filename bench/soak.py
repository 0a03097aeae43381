"""The cluster tests' soak, for longer: how soon the cluster settles, and whether our processes grow.

Rounds take turns: in one the cluster settles after each fault, in the next only after all of them. In the
second half nobody kills our processes, so that they have time to grow. A broken promise ends the run.
As root, from the repository: .venv/bin/python -m bench.soak --minutes 20
"""

import argparse
import itertools
import json
import os
import re
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from aliquot.sim.state import STATE_PATH
from bench.api_restarts import BACK_OFF_DEADLINE, seconds_to_run
from tests.e2e.dra import CLAIM_TEMPLATES
from tests.e2e.soak.faults import FAULTS, RESTARTING_THE_API_SERVER, SPARING_OUR_PROCESSES
from tests.e2e.soak.modes import by_claim, mixed_cluster
from tests.e2e.soak.run import Soak
from tests.e2e.waiting import wait_for
from tests.e2e.workloads import Pods

# The simulated driver keeps in this shared file what a real one keeps in the kernel.
DRIVER_PAGES = re.compile(rf"/{STATE_PATH}\n.*?^Rss:\s*(\d+)", re.DOTALL | re.MULTILINE)


def footprint(cluster, component, node=""):
    """Over all of the container's processes. The first one tells its lives apart."""
    node, processes = cluster.process_ids(component, node)
    kib = driver_kib = descriptors = 0
    for process in processes:  # a probe may have ended meanwhile
        mappings = cluster.on(node, "cat", f"/proc/{process}/smaps", check=False).stdout
        kib += sum(map(int, re.findall(r"(?m)^Rss:\s*(\d+)", mappings)))
        driver_kib += sum(map(int, DRIVER_PAGES.findall(mappings)))
        descriptors += len(cluster.on(node, "ls", f"/proc/{process}/fd", check=False).stdout.split())
    sample = {
        "RSS MiB": round(kib / 1024, 1),
        "of it the simulated driver's": round(driver_kib / 1024, 1),
        "descriptors": descriptors,
    }
    return min(processes, key=int), sample


def seconds_to_make_claim(pods, name):
    """From a new template, which is kube-controller-manager's work. The pod is never scheduled."""
    started = time.monotonic()
    pods.create(name, schedulingGates=[{"name": "example.com/never"}], **by_claim(pods, name, 1000))
    wait_for(lambda: pods.get(name)["status"].get("resourceClaimStatuses"), name, BACK_OFF_DEADLINE)
    pods.cluster.delete(CLAIM_TEMPLATES, name, pods.namespace)
    return round(time.monotonic() - started, 1)


def seconds_to_settle(soak, plain):
    """And beside it Kubernetes' own: to run a pod without a GPU on every node, and to make a claim."""
    healed = time.monotonic()
    with ThreadPoolExecutor() as threads:
        claim = threads.submit(seconds_to_make_claim, plain, f"claim-{len(soak.tenants.asked)}")
        runs = [threads.submit(seconds_to_run, plain, node, node) for node in soak.cluster.gpus]
        soak.settle(BACK_OFF_DEADLINE)
        settled = round(time.monotonic() - healed, 1)
    plain.clear()
    return settled, max(run.result() for run in runs), claim.result()


def measure(minutes, seed, api_rest):
    settling, lives = defaultdict(list), defaultdict(list)
    restarts = {"rest, seconds": api_rest, "made": 0, "skipped": 0}
    with mixed_cluster() as cluster:
        soak, plain = Soak(Pods(cluster), seed), Pods(cluster)
        ours = [("controller", ""), *(("agent", node) for node in cluster.gpus)]
        started = rested_at = time.monotonic()

        def settle(after):
            seconds = seconds_to_settle(soak, plain)
            print("  settled in {} s; plain pods took {} s, a claim {} s".format(*seconds), flush=True)
            settling[after].append(seconds)
            soak.check_nothing_is_harmed_or_left()
            for component, node in ours:
                process, sample = footprint(cluster, component, node)
                lives[f"{component} {node}".strip(), process].append((time.monotonic(), sample))

        for one_by_one in itertools.cycle((True, False)):
            done = (time.monotonic() - started) / (60 * minutes)
            if done >= 1:
                break
            for fault in soak.shuffled(FAULTS if done < 0.5 else SPARING_OUR_PROCESSES):
                restarts_api = fault in RESTARTING_THE_API_SERVER
                if restarts_api and time.monotonic() < rested_at:
                    restarts["skipped"] += 1
                    continue
                soak.suffer(fault)
                if restarts_api:
                    restarts["made"] += 1
                    rested_at = time.monotonic() + api_rest
                if one_by_one:
                    settle(fault)
            if not one_by_one:
                settle("several in a row")

    longest = sorted(lives.items(), key=lambda life: len(life[1]))
    return {
        "minutes": round((time.monotonic() - started) / 60, 1),
        "pods": {"asked for": len(soak.tenants.asked), "seen running": len(soak.tenants.reports)},
        "restarts of the API server": restarts,
        "median seconds to settle": statistics.median(
            each for each, *_ in itertools.chain(*settling.values())
        ),
        "seconds to settle, to run plain pods and to make a claim": settling,
        "longest-lived processes": {
            name: {
                "minutes": round((samples[-1][0] - samples[0][0]) / 60, 1),
                **{figure: [sample[figure] for _, sample in samples] for figure in samples[0][1]},
            }
            for (name, _), samples in longest
        },
        "load": round(os.getloadavg()[2], 1),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--api-rest",
        type=float,
        default=0,
        metavar="SECONDS",
        help="skip a restart of the API server that would come this soon after the last",
    )
    options = parser.parse_args()
    print(json.dumps(measure(options.minutes, options.seed, options.api_rest), indent=1))
