"""What the node is apart from its driver: its PCI devices, its system and its container runtime."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from aliquot.agent.driver import Problem
from aliquot.agent.settings import Settings
from aliquot.core.labels import pci_labels, system_labels
from aliquot.core.pci import PciDevice
from aliquot.gpu.pci import pci_devices
from aliquot.host.features import read_features
from aliquot.host.machine import Machine
from aliquot.host.runtime.service import cdi_problem

_REVIEW_SECONDS = 30
_RETRY_SECONDS = 2


@dataclass(frozen=True)
class Hardware:
    pci: list[PciDevice]
    product: str
    labels: dict[str, str]
    """Those that need no driver."""


def read_hardware(machine: Machine) -> Hardware:
    attributes = read_features(machine).attributes
    kernel, system, dmi = (
        {name: value or "" for name, value in attributes[feature].items()}
        for feature in ("kernel.version", "system.osrelease", "system.dmiid")
    )
    pci = pci_devices(machine.sysfs)
    return Hardware(pci, dmi.get("product_name", ""), pci_labels(pci) | system_labels(kernel, system))


class MachineWatch:
    def __init__(self, settings: Settings, on_change: Callable[[], object]) -> None:
        self._machine = Machine.seen_at(settings.host.folder, settings.host / settings.sysfs)
        self._on_change = on_change
        self.hardware = read_hardware(self._machine)
        self.runtime_problem: Problem | None = None
        self.looked = asyncio.Event()

    async def follow_hardware(self) -> None:
        while True:
            await asyncio.sleep(_REVIEW_SECONDS)
            self.hardware = await asyncio.to_thread(read_hardware, self._machine)
            self._on_change()

    async def follow_runtime(self) -> None:
        """With CDI off a container starts without its GPUs and nothing says so, hence we ask."""
        while True:
            problem = await asyncio.to_thread(cdi_problem, self._machine)
            cause, _, remedy = (problem or "").partition(": ")
            self.runtime_problem = Problem(cause, remedy) if problem else None
            self.looked.set()
            self._on_change()
            await asyncio.sleep(_RETRY_SECONDS if problem else _REVIEW_SECONDS)
