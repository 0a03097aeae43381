"""What the node is apart from its driver: its PCI devices, its system and its container runtime."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from aliquot.agent.settings import Settings
from aliquot.api.labels import pci_labels, system_labels
from aliquot.core.pci import PciDevice
from aliquot.core.problems import Problem
from aliquot.host.identity import identity
from aliquot.host.machine import Machine
from aliquot.host.pci import pci_devices
from aliquot.nodesetup.features import read_features
from aliquot.nodesetup.runtime.discovery import find_runtime
from aliquot.nodesetup.runtime.service import CDIProblem, cdi_problem, shared_memory_problem

_HARDWARE_SECONDS = 60
_LOOK_SECONDS = 2


@dataclass(frozen=True)
class Hardware:
    """What sysfs and the operating system say about the node."""

    pci: list[PciDevice]
    product: str
    labels: dict[str, str]
    """The labels that need no driver."""


def read_hardware(machine: Machine) -> Hardware:
    attributes = read_features(machine).attributes
    kernel, system, dmi = (
        {name: value or "" for name, value in attributes[feature].items()}
        for feature in ("kernel.version", "system.osrelease", "system.dmiid")
    )
    pci = pci_devices(machine.sysfs)
    return Hardware(pci, dmi.get("product_name", ""), pci_labels(pci) | system_labels(kernel, system))


def _with_remedy(problem: CDIProblem) -> Problem:
    return Problem(problem.message, problem.remedy or "start the kubelet's container runtime")


class MachineWatch:
    """Keeps `hardware` and `runtime_problem` current. The latter means nothing until `looked` is set."""

    def __init__(self, settings: Settings, on_change: Callable[[], object]) -> None:
        self._machine = Machine.seen_at(settings.host.folder, settings.host / settings.sysfs)
        self._on_change = on_change
        self.hardware = read_hardware(self._machine)
        self.runtime_problem: Problem | None = None
        self.mps_problem: Problem | None = None
        self.cdi_is_off = False
        self.looked = asyncio.Event()

    async def follow_hardware(self) -> None:
        while True:
            await asyncio.sleep(_HARDWARE_SECONDS)
            self.hardware = await asyncio.to_thread(read_hardware, self._machine)
            self._on_change()

    async def follow_runtime(self) -> None:
        """Asks the runtime about CDI, since without it a container silently starts with no GPUs."""
        was_on = False
        while True:
            runtime = await asyncio.to_thread(find_runtime, self._machine)
            socket = self._machine.path(runtime.socket) if runtime else None
            asked = socket and identity(socket)
            problem = await asyncio.to_thread(cdi_problem, self._machine, runtime)
            if problem is None:
                self.mps_problem = await asyncio.to_thread(shared_memory_problem, self._machine, runtime)
            # A runtime that is restarting starts no container, and withdrawing the GPUs would fail pods.
            if problem is None or not was_on or problem.is_off:
                self.runtime_problem, was_on = _with_remedy(problem) if problem else None, problem is None
                self.cdi_is_off = problem is not None and problem.is_off
                self.looked.set()
                self._on_change()
            await asyncio.sleep(_LOOK_SECONDS)
            # The answer can only change when the runtime restarts, and then it makes a new socket.
            while problem is None and socket and identity(socket) == asked:
                await asyncio.sleep(_LOOK_SECONDS)
