"""What a GPU is, apart from how it was found."""

from dataclasses import dataclass
from enum import IntEnum


@dataclass(frozen=True)
class GPU:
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

    @property
    def usable_memory(self) -> int | None:
        """The bytes that processes can hold between them, contexts included."""
        return None if self.memory is None else self.memory - self.reserved_memory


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
