"""What the agent keeps of the pods on its node."""

from collections.abc import Collection
from dataclasses import dataclass

from aliquot.api.claims import ClaimUse, claim_uses
from aliquot.api.labels import NVIDIA
from aliquot.api.pod_grants import PodGrant, read_grant
from aliquot.api.pods import Pod, read_pod
from aliquot.api.shm_volumes import VolumeUse, shm_volume_uses
from aliquot.core.errors import InputError
from aliquot.kube.kinds import PODS, Object

DELETED = " (deleted)"
_STATIC_POD_UID = "kubernetes.io/config.mirror"


@dataclass(frozen=True)
class GPUPod:
    """A pod of this node that asks for GPUs, or has claims that may be for GPUs, and has not finished."""

    pod: Pod
    container_ids: dict[str, str]
    """The runtime's ID of each running container, by name."""
    grant: PodGrant | None
    grant_error: str = ""
    claims: tuple[ClaimUse, ...] = ()
    shm_volumes: tuple[VolumeUse, ...] = ()
    ran: frozenset[str] = frozenset()
    """The containers that have started at some time."""
    deleted: bool = False
    """Whether it has left the API server while its processes still run. Its name then ends in `DELETED`."""

    @property
    def uid(self) -> str:
        return self.pod.metadata.uid

    @property
    def name(self) -> str:
        return self.pod.key

    @property
    def reference(self) -> Object:
        metadata = self.pod.metadata
        return PODS.reference(metadata.name.removesuffix(DELETED), metadata.namespace, metadata.uid)


def read_gpu_pod(obj: Object) -> GPUPod | None:
    pod = read_pod(obj)
    claims = claim_uses(obj)
    if pod.finished or not (claims or any(name.startswith(NVIDIA) for name in pod.limited_resources)):
        return None
    status = obj.get("status") or {}
    statuses = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    ran = frozenset(each["name"] for each in statuses if each.get("containerID"))
    container_ids = {
        each["name"]: each.get("containerID", "").rpartition("/")[2]
        for each in statuses
        if "running" in each.get("state", {})
    }
    try:
        return GPUPod(pod, container_ids, read_grant(pod), "", claims, shm_volume_uses(obj), ran)
    except InputError as error:
        return GPUPod(pod, container_ids, None, str(error), claims, shm_volume_uses(obj), ran)


def by_kubelet_uid(pods: Collection[GPUPod]) -> dict[str, GPUPod]:
    """The kubelet knows a static pod by another UID than its copy in the API server has."""
    static = {uid: each for each in pods if (uid := each.pod.metadata.annotations.get(_STATIC_POD_UID))}
    return static | {each.uid: each for each in pods}
