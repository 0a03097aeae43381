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

from tests.e2e.soak.faults import FAULTS, RESTARTING_THE_API_SERVER, SPARING_OUR_PROCESSES
from tests.e2e.soak.modes import mixed_cluster
from tests.e2e.soak.run import Soak
from tests.e2e.workloads import Pods

# After repeated restarts of the API server, Kubernetes' own programs can back off for two minutes.
SETTLING_DEADLINE = 300


def footprint(cluster, component, node=""):
    """Over all of the container's processes. The first one tells its lives apart."""
    node, processes = cluster.process_ids(component, node)
    kib = descriptors = 0
    for process in processes:  # a probe may have ended meanwhile
        status = cluster.on(node, "cat", f"/proc/{process}/status", check=False).stdout
        kib += sum(map(int, re.findall(r"VmRSS:\s*(\d+)", status)))
        descriptors += len(cluster.on(node, "ls", f"/proc/{process}/fd", check=False).stdout.split())
    return min(processes, key=int), (round(kib / 1024, 1), descriptors)


def measure(minutes, seed, api_rest):
    settling, lives = defaultdict(list), defaultdict(list)
    restarts = {"rest, seconds": api_rest, "made": 0, "skipped": 0}
    with mixed_cluster() as cluster:
        soak = Soak(Pods(cluster), seed)
        ours = [("controller", ""), *(("agent", node) for node in cluster.gpus)]
        started = rested_at = time.monotonic()

        def settle(after):
            healed = time.monotonic()
            soak.settle(SETTLING_DEADLINE)
            settling[after].append(round(time.monotonic() - healed, 1))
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
        "seconds to settle": {"median": statistics.median(itertools.chain(*settling.values())), **settling},
        "longest-lived processes": {
            name: {
                "minutes": round((samples[-1][0] - samples[0][0]) / 60, 1),
                "RSS MiB": [rss for _, (rss, _) in samples],
                "descriptors": [descriptors for _, (_, descriptors) in samples],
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
