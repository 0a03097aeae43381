"""The cluster as `aliquot status` and `why` read it, once."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from aliquot.api.elastic_quotas import Team, read_team
from aliquot.api.gpunode import read_status
from aliquot.api.pods import Pod, read_pod
from aliquot.api.requests import Defaults
from aliquot.core.errors import AliquotError, InputError
from aliquot.explain.claims import ClusterClaims
from aliquot.kube.client import EVERYTHING, NOT_ENDED, Client, Selection
from aliquot.kube.errors import Forbidden, NotFound
from aliquot.kube.kinds import (
    COMPOSITE_ELASTIC_QUOTAS,
    DEPLOYMENTS,
    ELASTIC_QUOTAS,
    EVENTS,
    GPU_NODES,
    NODES,
    PODS,
    RESOURCE_CLAIMS,
    RESOURCE_QUOTAS,
    Object,
    is_ready,
    key_of,
)
from aliquot.scheduler.cache import Cache
from aliquot.scheduler.gangs import Member, read_member
from aliquot.scheduler.group_sizes import Size, read_size
from aliquot.scheduler.info import read_node_info, read_nomination, read_pod_info
from aliquot.scheduler.quota import read_allocated_claim, read_quota
from aliquot.scheduler.settings import VARIABLE, SchedulingSettings

_UNKNOWN_SIZE = Size(None)


class NotAllowed(AliquotError):
    """The user may not read the whole cluster."""


@dataclass
class ReadyComponents:
    """Which of Aliquot's own pods are ready. `agents` has the names of their nodes."""

    namespace: str = ""
    """The namespace of the Helm release, if that is known."""
    controller: bool = False
    agents: set[str] = field(default_factory=set)

    def add_pod(self, manifest: Object) -> None:
        metadata = manifest["metadata"]
        labels = metadata.get("labels") or {}
        if (
            labels.get("app.kubernetes.io/name") == "aliquot"
            and self.namespace in ("", metadata["namespace"])
            and "deletionTimestamp" not in metadata
            and is_ready(manifest)
        ):
            self.controller |= labels.get("app.kubernetes.io/component") == "controller"
            if labels.get("app.kubernetes.io/component") == "agent":
                self.agents.add(manifest["spec"]["nodeName"])


@dataclass
class ClusterSnapshot:
    """The scheduler's own cache, filled once, and what else an explanation needs."""

    cache: Cache
    defaults: Defaults = field(default_factory=Defaults)
    components: ReadyComponents | None = None
    """None if the snapshot does not have all of the cluster's pods."""
    nodes: dict[str, Object] = field(default_factory=dict)
    pods: dict[str, list[Pod]] = field(default_factory=lambda: defaultdict(list))
    """The pods that have not ended, by node. Those without a node are under the empty name."""
    claims: ClusterClaims = field(default_factory=ClusterClaims)
    whole_cluster: bool = True
    """False if it has only one namespace, and so no nodes."""
    team_reports: dict[Team, str] = field(default_factory=dict)
    """What the controller last wrote in each elastic quota's status."""
    members: list[Member] = field(default_factory=list)
    """The gang of the pod that is explained. `gang_size` and `warnings` are about that pod too."""
    gang_size: Size = _UNKNOWN_SIZE
    warnings: list[str] = field(default_factory=list)

    def add_node(self, node: Object) -> None:
        self.nodes[key_of(node)] = node
        self.cache.on_node(key_of(node), None, read_node_info(node))

    def add_pod(self, manifest: Object) -> None:
        pod = read_pod(manifest)
        self.pods[pod.spec.node_name].append(pod)
        self.claims.add_pod(manifest)
        if self.components:
            self.components.add_pod(manifest)
        if pod.spec.node_name:
            self.cache.on_pod(key_of(manifest), None, read_pod_info(pod, self.defaults))
        elif nominated := read_nomination(pod, self.defaults):
            self.cache.nominate(nominated)


async def read_cluster(client: Client) -> ClusterSnapshot:
    try:
        settings, namespace = await _installation(client)
        snapshot = ClusterSnapshot(Cache(settings), settings.request_defaults, ReadyComponents(namespace))
        for gpu_node in await client.list(GPU_NODES):
            snapshot.cache.on_gpu_node(key_of(gpu_node), None, read_status(gpu_node))
        for node in await client.list(NODES):
            snapshot.add_node(node)
        for quota in await client.list(RESOURCE_QUOTAS):
            snapshot.cache.quotas.on_quota(key_of(quota), None, read_quota(quota))
        await _read_teams(client, snapshot, EVERYTHING)
        async for page in client.pages(PODS, Selection(fields=NOT_ENDED)):
            for pod in page["items"]:
                snapshot.add_pod(pod)
        # Without a node that offers GPUs to claims, the right to read them is optional.
        uses_dra = any(gpu.device for status in snapshot.cache.gpu_nodes.values() for gpu in status.gpus)
        with suppress(NotFound, *(() if uses_dra else (Forbidden,))):
            await _read_claims(client, snapshot, EVERYTHING)
    except NotFound as error:
        raise AliquotError(f"Aliquot is not installed in the cluster at {client.server}") from error
    except Forbidden as error:
        raise NotAllowed(
            f"{error}. This takes the right to list nodes, gpunodes, pods, resourcequotas and, with DRA, "
            "resourceclaims cluster-wide; aliquot why needs only a namespace's own rights"
        ) from error
    return snapshot


async def read_around(client: Client, manifest: Object) -> ClusterSnapshot:
    """All that bears on one pod: the cluster or, for a user who may not read that, the pod's namespace."""
    own = Selection(manifest["metadata"]["namespace"])
    try:
        snapshot = await read_cluster(client)
    except NotAllowed:
        snapshot = await _read_namespace(client, own)
    # Only the pod's events tell why its node refuses a claim.
    if not snapshot.whole_cluster or manifest["spec"].get("resourceClaims"):
        about = f"involvedObject.uid={manifest['metadata']['uid']},type=Warning,reason!=FailedScheduling"
        with suppress(Forbidden):
            events = await client.list(EVENTS, Selection(own.namespace, fields=about))
            snapshot.warnings = [event.get("message", "") for event in events[-3:]]
    pod = read_pod_info(read_pod(manifest), snapshot.defaults)
    if pod.gang and not pod.node:
        try:
            members = (read_member(each, snapshot.defaults) for each in await client.list(PODS, own))
            snapshot.members = [each for each in members if each and each.pod.gang_key == pod.gang_key]
            snapshot.gang_size = await read_size(client, pod.namespace, pod.gang)
        except Forbidden as error:
            snapshot.gang_size = Size(
                None, f"It starts only with the rest of its gang {pod.gang.name}: {error}."
            )
    return snapshot


async def _read_namespace(client: Client, own: Selection) -> ClusterSnapshot:
    snapshot = ClusterSnapshot(Cache(SchedulingSettings()), whole_cluster=False)
    with suppress(Forbidden):
        for pod in await client.list(PODS, Selection(own.namespace, fields=NOT_ENDED)):
            snapshot.add_pod(pod)
        for quota in await client.list(RESOURCE_QUOTAS, own):
            snapshot.cache.quotas.on_quota(key_of(quota), None, read_quota(quota))
    with suppress(Forbidden, NotFound):
        await _read_claims(client, snapshot, own)
    await _read_teams(client, snapshot, own)
    return snapshot


async def _read_claims(client: Client, snapshot: ClusterSnapshot, selection: Selection) -> None:
    for claim in await client.list(RESOURCE_CLAIMS, selection):
        snapshot.claims.add(claim)
        snapshot.cache.quotas.on_claim(key_of(claim), None, read_allocated_claim(claim))


async def _read_teams(client: Client, snapshot: ClusterSnapshot, selection: Selection) -> None:
    """Where they cannot be read, the scheduler's own message still names the one that holds a pod back."""
    for kind in (ELASTIC_QUOTAS, COMPOSITE_ELASTIC_QUOTAS):
        with suppress(Forbidden, NotFound):
            for manifest in await client.list(kind, selection):
                with suppress(InputError):
                    snapshot.cache.quotas.on_team("", None, team := read_team(manifest))
                    status = manifest.get("status") or {}
                    used = ", ".join(f"{text} of {name}" for name, text in (status.get("used") or {}).items())
                    snapshot.team_reports[team] = f"The team uses {used}. " * bool(used) + status.get(
                        "message", ""
                    )


async def _installation(client: Client) -> tuple[SchedulingSettings, str]:
    """The chart's settings, whose defaults complete a pod's request, and its namespace."""
    try:
        found = await client.list(DEPLOYMENTS, Selection(fields="metadata.name=aliquot-controller"))
        pods = [each["spec"]["template"] | {"metadata": each["metadata"]} for each in found]
    except Forbidden:
        # Whoever may use these commands may list pods, and the controller's pods have the same settings.
        labels = "app.kubernetes.io/name=aliquot,app.kubernetes.io/component=controller"
        pods = await client.list(PODS, Selection(labels=labels))
    for pod in sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"]):
        for container in read_pod(pod).spec.containers:
            with suppress(msgspec.DecodeError):
                if text := container.variable(VARIABLE):
                    return msgspec.json.decode(text, type=SchedulingSettings), pod["metadata"]["namespace"]
    return SchedulingSettings(), ""
