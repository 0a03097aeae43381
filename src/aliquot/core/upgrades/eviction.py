"""Which of a node's pods must go before its driver changes, and which of those we may not evict."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any

from aliquot.core.labels import NVIDIA
from aliquot.core.pods import read_pod
from aliquot.core.upgrades.policy import Eviction

SKIP_LABEL = "nvidia.com/gpu-driver-upgrade-drain.skip"


@dataclass(frozen=True)
class Resident:
    """A pod that has not finished."""

    namespace: str
    name: str
    uid: str
    uses_gpus: bool
    owner_kind: str = ""
    """Of its controller. `Node` for a static pod."""
    has_empty_dir: bool = False
    skips_drain: bool = False
    leaving: bool = False

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    def obstacle(self, rules: Eviction) -> str | None:
        if self.leaving:
            return "is still ending"
        if self.owner_kind == "Node":
            return "is a static pod: remove its manifest from the node"
        if self.skips_drain:
            return f"is labelled {SKIP_LABEL}"
        if not self.owner_kind and not rules.force:
            return "has no controller to make it again, and force is off"
        if self.has_empty_dir and not rules.delete_empty_dir:
            return "has an emptyDir, and deleteEmptyDir is off"
        return None


def read_residents(objects: Iterable[dict[str, Any]], claiming: Container[str] = ()) -> list[Resident]:
    """`claiming` are the UIDs of the pods that have GPUs by a claim."""
    residents = []
    for obj in objects:
        pod = read_pod(obj)
        asked = (name for container in pod.all_containers for name in container.resources.limits)
        owners = [owner for owner in obj["metadata"].get("ownerReferences", ()) if owner.get("controller")]
        resident = Resident(
            pod.metadata.namespace,
            pod.metadata.name,
            pod.metadata.uid,
            # An idle pod counts too: it would keep the old driver's files.
            uses_gpus=pod.metadata.uid in claiming or any(name.startswith(NVIDIA) for name in asked),
            owner_kind=owners[0]["kind"] if owners else "",
            has_empty_dir=any("emptyDir" in volume for volume in obj["spec"].get("volumes", ())),
            skips_drain=pod.metadata.labels.get(SKIP_LABEL) == "true",
            leaving=pod.metadata.deletion_timestamp is not None,
        )
        residents += [] if pod.finished else [resident]
    return residents


def gpu_pods(residents: Iterable[Resident], *, withdrawn: bool) -> list[Resident]:
    """A DaemonSet's pod ignores the cordon, so evicting it is of use only once the GPUs are `withdrawn`."""
    return [each for each in residents if each.uses_gpus and (withdrawn or each.owner_kind != "DaemonSet")]


def still_blocking(residents: Iterable[Resident], blocked_by: Container[str]) -> list[Resident]:
    """On a failed node. Its GPUs are on offer again, so a DaemonSet's new pod is no sign of trouble."""
    residents = list(residents)
    evictable = gpu_pods(residents, withdrawn=False)
    return [each for each in residents if each in evictable or str(each) in blocked_by]


def drained_pods(residents: Iterable[Resident]) -> list[Resident]:
    """What a full drain removes."""
    return [
        each for each in residents if each.owner_kind not in ("DaemonSet", "Node") and not each.skips_drain
    ]
