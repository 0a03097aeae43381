"""Shares, and grants: shares placed on named GPUs."""

from dataclasses import dataclass
from enum import StrEnum


class Priority(StrEnum):
    """A tenant yields the GPU whenever one of a higher priority has work."""

    LOW = "low"
    NORMAL = "normal"
    HIGH = "high"


@dataclass(frozen=True)
class Share:
    """What a workload gets of one GPU."""

    memory: int | None = None
    """Bytes. None sets no limit and books nothing."""
    compute: int | None = None
    """Percent of GPU time, 1 to 100. None takes an equal part of what the others leave."""
    burst: bool = False
    """Whether `compute` is a guarantee that may be exceeded while the GPU is idle, and not a cap."""
    priority: Priority = Priority.NORMAL
    mps: bool = False
    """Whether compute and priority are left to MPS. Then `compute` is a percent of the GPU's threads."""


@dataclass(frozen=True)
class Grant:
    """What one tenant holds."""

    tenant: str
    """Unique on the node, and safe as a file name: letters, digits, `.`, `_` and `-`."""
    name: str
    """What people call the tenant. Any text."""
    shares: dict[str, Share]
    """By GPU UUID, in the order in which the tenant sees the GPUs."""

    @property
    def mps(self) -> bool:
        return any(share.mps for share in self.shares.values())
