"""What a GPU is, apart from how it was found."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum

from aliquot.core.mig_parts import GPUInstance, MigDevice, MigProfile


@dataclass(frozen=True)
class GPU:
    """A card or a MIG device as the driver describes it, without anything that it is doing."""

    uuid: str
    """With its `GPU-` prefix. The only name that is the same in every container and after a reboot."""
    index: int
    """NVML's, which is what `nvidia-smi` shows. It follows the PCI address."""
    minor: int
    """The N of `/dev/nvidiaN`, which need not be the index."""
    name: str
    memory: int | None
    """Bytes. None where the GPU shares the host's memory and NVML gives no figure, as on GB10."""
    pci_address: str
    """As sysfs writes it: `0000:3b:00.0`."""
    compute_capability: tuple[int, int]
    numa_node: int | None = None
    reserved_memory: int = 0
    """The bytes of `memory` that the driver keeps for itself."""
    mig_capable: bool = False
    mig_enabled: bool = False
    mig_pending: bool = False
    """Whether the other MIG mode has been set, and waits for a reset."""
    mig_profiles: tuple[MigProfile, ...] = ()
    """Older drivers list none until MIG is on."""
    gpu_instances: tuple[GPUInstance, ...] = ()
    mig_devices: tuple[MigDevice, ...] = ()
    mig: MigDevice | None = None
    """Set where this is a MIG device, which `with_mig_devices` describes as a GPU of its own."""

    @property
    def number(self) -> str:
        """For people: `1`, or `1:2` for a MIG device."""
        return f"{self.index}:{self.mig.index}" if self.mig else str(self.index)

    @property
    def usable_memory(self) -> int | None:
        """The bytes that processes can hold between them, contexts included."""
        return None if self.memory is None else self.memory - self.reserved_memory


def with_mig_devices(gpus: Iterable[GPU]) -> list[GPU]:
    """Each GPU, followed by its MIG devices, which are offered, held and probed just as GPUs are."""
    listed = []
    for gpu in gpus:
        listed.append(gpu)
        listed += [
            GPU(
                uuid=device.uuid,
                index=gpu.index,
                minor=gpu.minor,
                name=f"{gpu.name} MIG {device.profile}",
                memory=device.memory,
                pci_address=gpu.pci_address,
                compute_capability=gpu.compute_capability,
                numa_node=gpu.numa_node,
                mig=device,
            )
            for device in gpu.mig_devices
        ]
    return listed


@dataclass(frozen=True)
class LostGPU:
    """A GPU that the driver counts but cannot describe."""

    index: int
    reason: str


@dataclass(frozen=True)
class GPUMemory:
    """Bytes. `total` is the sum of the other three."""

    total: int
    reserved: int
    used: int
    free: int


@dataclass(frozen=True)
class GPUProcess:
    """A process that the driver lists on one GPU."""

    pid: int
    """In the caller's PID namespace; older drivers give the host's."""
    memory: int | None
    """Bytes that the card holds for it, without managed memory. None where the driver does not say."""


class PCIPath(IntEnum):
    """What lies between two GPUs on PCI. Greater is closer."""

    CROSS_CPU = 1
    SAME_CPU = 2
    HOST_BRIDGE = 3
    SEVERAL_SWITCHES = 4
    ONE_SWITCH = 5
    SAME_BOARD = 6


@dataclass(frozen=True, order=True)
class Link:
    """How two GPUs are joined. Greater is faster."""

    nvlinks: int
    pci: PCIPath


Links = Mapping[frozenset[str], Link]
"""By each pair of UUIDs."""
