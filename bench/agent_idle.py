"""Measures an idle agent with eight simulated GPUs: memory, CPU and API writes, its children included.

The simulated driver is small, so this is our own overhead. A real NVML adds its own to the child.
As root, from the repository: .venv/bin/python -m bench.agent_idle
"""

import argparse
import json
import os
import time

from tests.e2e.cluster import Cluster
from tests.e2e.waiting import wait_for

NODE = "node-1"


def processes(cluster):
    return cluster.process_ids("agent", NODE)[1]


def cpu_seconds(cluster):
    """User and system time, with that of children that have ended."""
    stats = cluster.on(NODE, "cat", *(f"/proc/{pid}/stat" for pid in processes(cluster))).splitlines()
    ticks = sum(int(field) for stat in stats for field in stat.rpartition(")")[2].split()[11:15])
    return ticks / os.sysconf("SC_CLK_TCK")


def memory_mib(cluster, measure):
    """Per process. Rss counts a page that they share once for each, so its sum is the upper bound."""
    lines = cluster.on(NODE, "cat", *(f"/proc/{pid}/smaps_rollup" for pid in processes(cluster))).splitlines()
    return [round(int(line.split()[1]) / 1024, 1) for line in lines if line.startswith(f"{measure}:")]


def measure(seconds):
    with Cluster.started("bench", "up", GPUS="8xH100") as cluster:
        wait_for(lambda: cluster.gpu_node(NODE)["ready"], "the node to be ready")
        time.sleep(10)
        log = cluster.state / "run/logs/agent-writes.jsonl"
        writes, cpu, started = len(log.read_text().splitlines()), cpu_seconds(cluster), time.monotonic()
        time.sleep(seconds)
        cpu = (cpu_seconds(cluster) - cpu) / (time.monotonic() - started)
        return {
            "percent of a core": round(100 * cpu, 2),
            "RSS MiB": memory_mib(cluster, "Rss"),
            "PSS MiB": memory_mib(cluster, "Pss"),
            "API writes": len(log.read_text().splitlines()) - writes,
            "load": round(os.getloadavg()[0], 1),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=120)
    print(json.dumps(measure(parser.parse_args().seconds), indent=1))
