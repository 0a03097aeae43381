"""The cluster tests' soak, for longer: how soon the cluster settles, and whether our processes grow.

Rounds take turns: in one the cluster settles after each fault, in the next only after all of them. In the
second half nobody kills our processes, so that they have time to grow. A broken promise ends the run.
As root, from the repository: .venv/bin/python -m bench.soak --minutes 20
"""

import argparse
import itertools
import json
import os
import statistics
import time
from collections import defaultdict

from tests.e2e.soak.faults import FAULTS, SPARING_OUR_PROCESSES
from tests.e2e.soak.modes import mixed_cluster
from tests.e2e.soak.run import Soak
from tests.e2e.workloads import Pods

# After repeated restarts of the API server, Kubernetes' own programs can back off for two minutes.
SETTLING_DEADLINE = 300


def footprint(cluster, component, node=""):
    node, processes = cluster.process_ids(component, node)
    main = f"/proc/{min(processes, key=int)}"
    status = dict(line.split(":", 1) for line in cluster.on(node, "cat", f"{main}/status").splitlines())
    descriptors = len(cluster.on(node, "ls", f"{main}/fd").split())
    return main, (round(int(status["VmRSS"].split()[0]) / 1024, 1), descriptors)


def measure(minutes, seed):
    settling, lives = defaultdict(list), defaultdict(list)
    with mixed_cluster() as cluster:
        soak = Soak(Pods(cluster), seed)
        ours = [("controller", ""), *(("agent", node) for node in cluster.gpus)]
        started = time.monotonic()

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
                soak.suffer(fault)
                if one_by_one:
                    settle(fault)
            if not one_by_one:
                settle("all in a row")

    longest = sorted(lives.items(), key=lambda life: len(life[1]))
    return {
        "minutes": round((time.monotonic() - started) / 60, 1),
        "pods": {"asked for": len(soak.tenants.asked), "seen running": len(soak.tenants.reports)},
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
    options = parser.parse_args()
    print(json.dumps(measure(options.minutes, options.seed), indent=1))
