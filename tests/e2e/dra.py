"""Nodes on the DRA route, and claims for pods, as tests and benchmarks need them."""

from contextlib import contextmanager

from aliquot.api.claims import ROUTE_LABEL
from aliquot.kube.kinds import RESOURCE_CLAIMS, RESOURCE_SLICES, Kind
from tests.claims import claim, claiming, request, using
from tests.e2e.cluster import needs_claims
from tests.e2e.waiting import wait_for
from tests.e2e.workloads import SLEEP, container

CLAIM_TEMPLATES = Kind(
    "resource.k8s.io/v1", "ResourceClaimTemplate", "resourceclaimtemplates", namespaced=True
)


def listed(cluster, node):
    """The devices in the node's slice, by UUID."""
    slices = cluster.list(RESOURCE_SLICES, fields=f"spec.nodeName={node}")
    devices = (device for each in slices for device in each["spec"].get("devices", ()))
    return {each["attributes"]["uuid"]["string"]: each for each in devices if "uuid" in each["attributes"]}


@contextmanager
def by_claims(cluster, *nodes):
    """It ends once the nodes offer their GPUs as before, so delete your pods inside the block."""
    needs_claims()
    before = {node: cluster.settled_count(node) for node in nodes}
    try:
        for node in nodes:
            cluster.label(node, {ROUTE_LABEL: "true"})
        for node in nodes:
            wait_for(lambda node=node: listed(cluster, node), f"the slice of {node}")
            # Otherwise the count from before could end the wait below.
            cluster.wait_offering(node, 0)
        yield
    finally:
        for node in nodes:
            cluster.label(node, {ROUTE_LABEL: None})
        for node, count in before.items():
            wait_for(lambda node=node: not listed(cluster, node), f"the slice of {node} to go")
            cluster.wait_offering(node, count)


def add_claim(pods, name, *requests, configs=()):
    return pods.cluster.create(
        RESOURCE_CLAIMS, claim(name, *requests, namespace=pods.namespace, configs=configs)
    )


def user_of(*uses, name="main", command=SLEEP):
    return using(container(name, command, limits=None), *uses)


def create_with_claim(pods, name, command=SLEEP, node=None, spec=None, **asked):
    """A pod, and a claim of the same name with one request."""
    add_claim(pods, name, request(**asked))
    return pods.create(name, node=node, **claiming(user_of(name, command=command)), **(spec or {}))
