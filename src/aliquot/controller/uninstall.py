"""Removes what Aliquot made while it ran, which Helm does not know of. Safe to run again."""

import asyncio
import time
from collections.abc import AsyncIterator, Collection

from aliquot.api import node_condition
from aliquot.api.dialects.hami import CORES, MEMORY
from aliquot.api.labels import MPS_LABEL, OWNED_ANNOTATION
from aliquot.controller.cluster_state import LEASE_NAME
from aliquot.controller.crd_definitions import definitions
from aliquot.controller.driver_pools import pool_definition
from aliquot.controller.olm.contents import BUNDLED_LABEL
from aliquot.core.errors import AliquotError, InputError
from aliquot.kube import kinds
from aliquot.kube.client import NOT_ENDED, Client, Selection, list_if_installed
from aliquot.kube.events import Events
from aliquot.kube.kinds import CRDS, DAEMON_SETS, GPU_NODES, LEASES, NODES, PODS, Kind, Object, is_ready
from aliquot.kube.ownership import OWNED_LABEL, is_foreign_now
from aliquot.maintenance import draining
from aliquot.maintenance.record import POOL_LABEL, STATE_LABEL, read_node
from aliquot.maintenance.rollout import first_names
from aliquot.scheduler.settings import SCHEDULER_NAME

OURS = f"{OWNED_LABEL}=true"
SERVICES = "app.kubernetes.io/name=aliquot,app.kubernetes.io/component in (agent,controller)"
MPS_DAEMONS = "app.kubernetes.io/name=aliquot,app.kubernetes.io/component=mps"
CLEANERS = "app.kubernetes.io/name=aliquot,app.kubernetes.io/component=uninstall-node"
OUR_KINDS = (kinds.CONFIG_MAPS, kinds.SECRETS, DAEMON_SETS, kinds.RUNTIME_CLASSES)
PREFIX = "aliquot.dev/"
PATIENCE_SECONDS = 90
NEEDED_BY_GPU_PODS = {POOL_LABEL: "the driver container", MPS_LABEL: "the MPS control daemon"}
"""What running GPU pods depend on, by the node label that keeps its DaemonSet's pod there."""


def node_patch(node: Object, kept: Collection[str] = ()) -> Object:
    """Takes off the labels that the agent set, and whatever has our prefix. Empty if there is nothing."""
    labels, annotations = (node["metadata"].get(part) or {} for part in ("labels", "annotations"))
    owned = annotations.get(OWNED_ANNOTATION, "").split(",")
    removals = {
        "labels": {key: None for key in labels if key in owned or key.startswith(PREFIX)},
        "annotations": {key: None for key in annotations if key.startswith(PREFIX)},
    }
    for key in kept:
        del removals["labels"][key]
    upgraded = read_node(node)
    if upgraded.setup and upgraded.state:
        removals["labels"][STATE_LABEL] = None
    # Nobody else would lift the cordon of an unfinished upgrade.
    spec = {"spec": {"unschedulable": None}} if upgraded.record and upgraded.record.cordoned else {}
    return {"metadata": removals, **spec} if any(removals.values()) else {}


class Uninstaller:
    """Cleans up after Helm has removed the services. It keeps whatever running GPU pods depend on."""

    def __init__(self, client: Client, namespace: str, node_pod: Object | None) -> None:
        """`node_pod` is the pod that cleans one node. Without it, files on the nodes stay."""
        self._client = client
        self._namespace = namespace
        self._node_pod = node_pod

    async def run(self) -> AsyncIterator[str]:
        """Yields a sentence about each thing that it leaves."""
        client = self._client
        for agents in await client.list(DAEMON_SETS, Selection(fields="metadata.name=aliquot-agent")):
            where = agents["metadata"]["namespace"]
            raise InputError(f"Aliquot is still installed in {where}: use `helm uninstall`, which runs this")
        nodes = await client.list(NODES)
        reachable = {node["metadata"]["name"] for node in nodes if is_ready(node)}
        # While they run, they would put everything back.
        await self._require_stopped(SERVICES, reachable)
        gpu_nodes = {obj["metadata"]["name"] for obj in await self._list(GPU_NODES)}
        touched = [node for node in await client.list(NODES) if node_patch(node)]
        visited = gpu_nodes | {node["metadata"]["name"] for node in touched}
        kept: dict[str, dict[str, str]] = {}
        for node in touched:
            name, labels = node["metadata"]["name"], node["metadata"].get("labels") or {}
            running = {key: labels[key] for key in NEEDED_BY_GPU_PODS if key in labels}
            if running and (reason := await self._reason_to_keep(name, running)):
                kept[name] = running
                yield reason
        await self._stop_mps(touched, {name for name in kept if MPS_LABEL in kept[name]}, reachable)
        for name in sorted((visited - reachable) | await self._clean_nodes(visited & reachable)):
            yield f"files may be left on {name}: run `aliquot uninstall --node` there"
        for node in touched:
            name = node["metadata"]["name"]
            await self._restore(node, has_gpus=name in gpu_nodes, kept=kept.get(name, ()))
        needed_pools = {each[POOL_LABEL] for each in kept.values() if POOL_LABEL in each}
        for kind in OUR_KINDS:
            for obj in await client.list(kind, Selection(self._namespace, OURS, metadata_only=True)):
                if obj["metadata"]["labels"].get(POOL_LABEL) not in needed_pools:
                    await client.delete(kind, obj["metadata"]["name"], self._namespace)
        for obj in await self._list(kinds.RESOURCE_SLICES, OURS):
            await client.delete(kinds.RESOURCE_SLICES, obj["metadata"]["name"])
        for lease in (LEASE_NAME, SCHEDULER_NAME):
            await client.delete(LEASES, lease, self._namespace)
        for crd in (*definitions(), pool_definition()):
            if left := await self._remove_crd(crd):
                yield left

    async def _reason_to_keep(self, name: str, labels: Collection[str]) -> str | None:
        """With the agent gone no further GPU pod can start, so those that are there now are all."""
        node_pods = await draining.pods_on(self._client, name)
        if not (users := [str(pod) for pod in node_pods if pod.uses_gpus]):
            return None
        kept = " and ".join(NEEDED_BY_GPU_PODS[key] for key in labels)
        reason = (
            f"kept {kept} on {name} for {first_names(users)}: "
            f"run `aliquot uninstall --namespace {self._namespace}` again afterwards"
        )
        # Helm shows nothing of what its hook prints.
        await Events(self._client, "aliquot-uninstall").warning(
            NODES.reference(name), "KeptForGPUPods", reason
        )
        return reason

    async def _stop_mps(self, nodes: list[Object], kept: set[str], reachable: set[str]) -> None:
        """The chart has Helm leave this DaemonSet, since clients end with their daemon."""
        if not kept:
            await self._client.delete(DAEMON_SETS, "aliquot-mps", self._namespace)
        for metadata in (node["metadata"] for node in nodes):
            if metadata["name"] not in kept and MPS_LABEL in (metadata.get("labels") or {}):
                await self._client.patch(NODES, metadata["name"], {"metadata": {"labels": {MPS_LABEL: None}}})
        await self._require_stopped(MPS_DAEMONS, reachable - kept)

    async def _require_stopped(self, labels: str, nodes: set[str]) -> None:
        if running := await self._wait_for_pods(labels, nodes):
            raise AliquotError(f"our pods on {', '.join(sorted(running))} have not stopped: try again")

    async def _list(self, kind: Kind, labels: str = "") -> list[Object]:
        return await list_if_installed(self._client, kind, Selection(labels=labels, metadata_only=True))

    async def _wait_for_pods(self, labels: str, nodes: set[str]) -> set[str]:
        """Returns those of `nodes` on which such a pod has still not ended."""
        end = time.monotonic() + PATIENCE_SECONDS
        selection = Selection(self._namespace, labels, NOT_ENDED)
        while True:
            busy = nodes & {pod["spec"].get("nodeName") for pod in await self._client.list(PODS, selection)}
            if not busy or time.monotonic() > end:
                return busy
            await asyncio.sleep(0.5)

    async def _clean_nodes(self, nodes: set[str]) -> set[str]:
        """Returns the nodes that it could not clean."""
        if self._node_pod is None:
            return nodes
        metadata = {**self._node_pod["metadata"], "namespace": self._namespace}
        for node in sorted(nodes):
            spec = {**self._node_pod["spec"], "nodeName": node}
            await self._client.create(PODS, {"metadata": metadata, "spec": spec})
        await self._wait_for_pods(CLEANERS, nodes)
        pods = await self._client.list(PODS, Selection(self._namespace, CLEANERS))
        for pod in pods:
            await self._client.delete(PODS, pod["metadata"]["name"], self._namespace)
        return nodes - {pod["spec"]["nodeName"] for pod in pods if pod["status"]["phase"] == "Succeeded"}

    async def _restore(self, node: Object, has_gpus: bool, kept: Collection[str]) -> None:
        name = node["metadata"]["name"]
        if has_gpus and (ours := node["status"].get("capacity", {}).keys() & {MEMORY, CORES}):
            status = {"capacity": dict.fromkeys(ours), "allocatable": dict.fromkeys(ours)}
            await self._client.patch(NODES, name, {"status": status}, subresource="status")
        if node_condition.read_condition(node):
            removal = {"status": {"conditions": [node_condition.REMOVAL]}}
            await self._client.patch(NODES, name, removal, subresource="status", style="strategic-merge")
        await self._client.patch(NODES, name, node_patch(node, kept))

    async def _remove_crd(self, crd: Object) -> str | None:
        name, spec = crd["metadata"]["name"], crd["spec"]
        if await is_foreign_now(self._client, name):
            return None
        kind = Kind(
            f"{spec['group']}/{spec['versions'][0]['name']}", spec["names"]["kind"], spec["names"]["plural"]
        )
        installed = await self._client.find(CRDS, name)
        if installed and BUNDLED_LABEL in installed["metadata"]["labels"]:
            for obj in await self._list(kind) if kind == GPU_NODES else ():
                await self._client.delete(kind, obj["metadata"]["name"])
            return None
        # Deleting a CRD deletes its objects, and only GPUNodes are ours.
        if kind != GPU_NODES and (objects := await self._list(kind)):
            return f"kept the CRD {name}, which holds {len(objects)} object(s) of yours"
        await self._client.delete(CRDS, name)
        return None
