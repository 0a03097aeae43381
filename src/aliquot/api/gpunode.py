"""The GPUNode kind: what a node's agent reports. It has the node's name, and its CRD comes from here."""

import sys
from enum import StrEnum
from typing import Any

import msgspec

from aliquot.api.versions import NewerFormat

VERSION = 1


class Model(msgspec.Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    """Later releases may add fields, each with a default, and readers skip those that they do not know."""


class Offer(StrEnum):
    """How a GPU is offered to pods."""

    WHOLE = "whole"
    TIME_SLICING = "timeSlicing"
    FRACTIONAL = "fractional"
    MPS = "mps"
    DRA = "dra"
    NONE = "none"


class OfferedSlices(Model, frozen=True, kw_only=True):
    """MPS slices of one size."""

    resource: str
    count: int
    memory_mib: int = msgspec.field(default=0, name="memoryMiB")
    """Each one's limit. 0 is none."""


class OfferedGPU(Model, frozen=True, kw_only=True):
    """One GPU or MIG device, and how it is offered."""

    uuid: str
    index: int
    mig_index: int | None = None
    """Set for a MIG device: its place in the GPU that `index` names."""
    mig_enabled: bool = False
    """Set for a GPU in MIG mode. Its MIG devices follow it in the list."""
    model: str
    healthy: bool
    offer: Offer
    resource: str
    """The name under which pods ask for it, such as `nvidia.com/gpu`."""
    replicas: int
    """The most containers that can hold it at once."""
    slices: tuple[OfferedSlices, ...] = ()
    """Under MPS, all that it is offered as. `resource` is then the largest."""
    memory_mib: int | None = msgspec.field(default=None, name="memoryMiB")
    """None where the driver gives no figure."""
    ungranted_mib: int = msgspec.field(default=0, name="ungrantedMiB")
    """Memory held by processes outside any grant, which is not offered."""
    set_aside_mib: int = msgspec.field(default=0, name="setAsideMiB")
    """Memory that is not offered to claims, and is there for their memory limits and overlap groups."""
    numa_node: int | None = None
    pci_address: str = ""
    problem: str = ""
    """Why it is not healthy."""
    affected_pods: tuple[str, ...] = ()
    """While it is not healthy, the pods that hold it, each as `namespace/name`."""
    broken: bool = False
    """Whether it is lost or needs a reset."""
    evict: tuple[str, ...] = ()
    """While it is broken, the UIDs of the pods that hold it, for the controller to evict."""
    device: str = ""
    """Its name in the ResourceSlice, if it is offered to claims or held by one."""
    links: dict[str, int] = {}
    """How well it is connected to each other GPU, by UUID. Higher is better."""

    @property
    def resources(self) -> set[str]:
        return {self.resource, *(each.resource for each in self.slices)} - {""}


class OfferedVMDevice(Model, frozen=True, kw_only=True):
    """A GPU that is bound to vfio-pci, or a vGPU."""

    id: str
    """Its PCI address, or a vGPU's UUID."""
    resource: str
    pci_address: str
    """Of the GPU that it is, or is a part of."""
    problem: str = ""
    """Why no virtual machine gets it."""


class MigState(StrEnum):
    """The values of the label `nvidia.com/mig.config.state`."""

    PENDING = "pending"
    SUCCESS = "success"
    FAILED = "failed"


class MigStatus(Model, frozen=True, kw_only=True):
    """How far the node is with the MIG layout that it was asked for."""

    config: str
    state: MigState
    message: str = ""
    reboot_required: bool = False


class StageState(StrEnum):
    """A stage that waits may pass by itself. One that has failed names a remedy."""

    PASSED = "passed"
    FAILED = "failed"
    WAITING = "waiting"


class Stage(Model, frozen=True, kw_only=True):
    """One step on the way to ready. Stages after a failed one are waiting."""

    name: str
    """`driver`, `runtime`, `cuda` or `plugin`; `fabric` too with an NVSwitch, and `mps` with MPS.

    A node for virtual machines has `vfio` and `plugin`.
    """
    state: StageState
    message: str = ""
    remedy: str = ""


class ConfigInUse(Model, frozen=True, kw_only=True):
    """The device-plugin config that the node follows. Without one, GPUs are offered whole."""

    config_map: str = ""
    key: str = ""
    error: str = ""
    """What is wrong with the config that was chosen. The last good one stays in use."""
    warnings: tuple[str, ...] = ()
    """Such as fields that are accepted and not acted on."""


class GPUNodeStatus(Model, frozen=True, kw_only=True):
    """A node's GPUs, their health, and whether the node is ready for GPU pods."""

    version: int = 1
    """Of this status. Absent means 1."""
    ready: bool
    summary: str = ""
    """One line for `kubectl get gpunodes`."""
    driver_version: str = ""
    cuda_version: str = ""
    gpus: tuple[OfferedGPU, ...] = ()
    vm_devices: tuple[OfferedVMDevice, ...] = ()
    mig: MigStatus | None = None
    stages: tuple[Stage, ...] = ()
    config: ConfigInUse = ConfigInUse()
    notes: tuple[str, ...] = ()
    """What an admin should know and that does not stop the node, such as a part that is switched off."""
    evict: tuple[str, ...] = ()
    """The UIDs of the node's pods that stay above their memory grant, for the controller to evict."""
    resizes: dict[str, str] = {}
    """By `POD-UID/ID` of a resize that the agent has dealt with, why it was refused. Empty if it holds."""
    claim_users: dict[str, tuple[str, ...]] = {}
    """By `namespace/name` of a claim that pods can share, the UIDs of those that may have a process here."""

    @property
    def failed_stage(self) -> Stage | None:
        return next((stage for stage in self.stages if stage.state is StageState.FAILED), None)


def read_status(gpu_node: dict[str, Any]) -> GPUNodeStatus:
    """The status of a GPUNode object. One that is missing or cannot be read is not ready, and has no GPU."""
    given = {"ready": False, **(gpu_node.get("status") or {})}
    if isinstance(version := given.get("version"), int) and version > VERSION:
        return GPUNodeStatus(ready=False, summary=str(NewerFormat("its GPUNode", version, VERSION)))
    try:
        status = msgspec.convert(given, GPUNodeStatus)
    except msgspec.ValidationError as error:
        return GPUNodeStatus(ready=False, summary=f"its GPUNode cannot be read ({error}): upgrade Aliquot")
    for gpu in status.gpus:
        # Every card names every other. One copy of each UUID matters to the controller of a large cluster.
        for uuid in list(gpu.links):
            gpu.links[sys.intern(uuid)] = gpu.links.pop(uuid)
    return status
