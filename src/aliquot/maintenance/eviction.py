"""The one rule for which pods Aliquot may evict by itself, and which pods a driver change needs gone."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from aliquot.api.claims import ClaimUse, claim_uses
from aliquot.api.driver_policy import Eviction
from aliquot.api.labels import NVIDIA
from aliquot.api.pods import Pod, read_pod
from aliquot.api.shm_volumes import shm_volume_uses

SKIP_LABEL = "nvidia.com/gpu-driver-upgrade-drain.skip"


class Spared(StrEnum):
    """Why a pod is not evicted. Each value completes a sentence that starts with the pod's name."""

    STATIC = "is a static pod"
    LABELLED = f"is labelled {SKIP_LABEL}"
    NO_CONTROLLER = "has no controller to make it again"
    EMPTY_DIR = "has an emptyDir, whose files would be lost"


@dataclass(frozen=True)
class NodePod:
    """A pod that has not finished, reduced to what decides whether it may be evicted."""

    namespace: str
    name: str
    uid: str
    uses_gpus: bool
    owner_kind: str = ""
    """The kind of its controller, which is `Node` for a static pod."""
    has_empty_dir: bool = False
    """An emptyDir that only makes /dev/shm larger does not count, since every pod has a /dev/shm."""
    skips_drain: bool = False
    terminating: bool = False

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class Blocker(NamedTuple):
    """Something that a drain waits for. As text, it is a sentence for users."""

    pod: str
    """As `namespace/name`. It is empty if the cause is not a pod."""
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.pod} {self.reason}".strip()


def spared(pod: NodePod, rules: Eviction) -> Spared | None:
    """None if evicting the pod loses nothing, or only what the `rules` give up."""
    if pod.owner_kind == "Node":
        return Spared.STATIC
    if pod.skips_drain:
        return Spared.LABELLED
    if not pod.owner_kind and not rules.force:
        return Spared.NO_CONTROLLER
    if pod.has_empty_dir and not rules.delete_empty_dir:
        return Spared.EMPTY_DIR
    return None


def uses_gpus(pod: Pod, uses: Iterable[ClaimUse], claims: Mapping[str, bool]) -> bool:
    """Whether the pod has to end before the driver changes. An idle one does: it has the driver's files.

    `claims` says by `namespace/name` whether a claim has any of our devices. One not read yet may have.
    """
    return any(name.startswith(NVIDIA) for name in pod.limited_resources) or any(
        claims.get(f"{pod.metadata.namespace}/{use.claim}", True) for use in uses
    )


def read_node_pods(objects: Iterable[dict[str, Any]], claims: Mapping[str, bool]) -> list[NodePod]:
    """`claims` is as for `uses_gpus`."""
    node_pods = []
    for obj in objects:
        pod = read_pod(obj)
        owners = [owner for owner in obj["metadata"].get("ownerReferences", ()) if owner.get("controller")]
        node_pod = NodePod(
            pod.metadata.namespace,
            pod.metadata.name,
            pod.metadata.uid,
            uses_gpus=uses_gpus(pod, claim_uses(obj), claims),
            owner_kind=owners[0]["kind"] if owners else "",
            has_empty_dir=_has_empty_dir(obj),
            skips_drain=pod.metadata.labels.get(SKIP_LABEL) == "true",
            terminating=pod.metadata.deletion_timestamp is not None,
        )
        node_pods += [] if pod.finished else [node_pod]
    return node_pods


def _has_empty_dir(obj: dict[str, Any]) -> bool:
    uses = shm_volume_uses(obj)
    only_shm = {use.volume for use in uses} - {use.volume for use in uses if not use.at_shm}
    return any(
        volume["emptyDir"].get("medium") != "Memory" or volume["name"] not in only_shm
        for volume in obj["spec"].get("volumes", ())
        if "emptyDir" in volume
    )


def gpu_pods(node_pods: Iterable[NodePod], *, withdrawn: bool) -> list[NodePod]:
    """A DaemonSet's pod ignores the cordon, so evicting it is of use only once the GPUs are `withdrawn`."""
    return [each for each in node_pods if each.uses_gpus and (withdrawn or each.owner_kind != "DaemonSet")]


def still_blocking(node_pods: Iterable[NodePod], blocked_by: Container[str]) -> list[NodePod]:
    """For a failed node. Its GPUs are on offer again, so a DaemonSet's new pod does not block a retry."""
    node_pods = list(node_pods)
    evictable = gpu_pods(node_pods, withdrawn=False)
    return [each for each in node_pods if each in evictable or str(each) in blocked_by]


def drained_pods(node_pods: Iterable[NodePod]) -> list[NodePod]:
    """What a full drain removes."""
    return [
        each for each in node_pods if each.owner_kind not in ("DaemonSet", "Node") and not each.skips_drain
    ]
