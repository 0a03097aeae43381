"""Sharing a real card, and what a pod with a share must see of it."""

from contextlib import contextmanager

from tests.e2e.node_programs import filled, gpus

NODE = "node-1"
FRACTIONAL = "sharing: {fractional: {resources: [{name: nvidia.com/gpu, replicas: 10}]}}"
# A context and the last 64 MiB block that did not fit.
UNUSABLE_MIB = 800


@contextmanager
def fractional(cluster):
    with cluster.configured({NODE: FRACTIONAL}):
        cluster.wait_offering(NODE, 10 * len(gpus(cluster, NODE)))
        yield


def assert_refused_at(pods, name, gib):
    seen = filled(pods, name)
    print(gib, "GiB:", seen)
    assert seen["total"] == gib * 1024
    assert gib * 1024 - UNUSABLE_MIB <= seen["taken"] < gib * 1024
    return seen
