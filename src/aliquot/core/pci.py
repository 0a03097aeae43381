"""A device on the PCI bus."""

from dataclasses import dataclass

NVIDIA = "10de"
VGA_CONTROLLER = "0300"
CONTROLLER_3D = "0302"
OTHER_BRIDGE = "0680"


@dataclass(frozen=True)
class PciDevice:
    """IDs are four lower-case hex digits with no `0x`, as NFD writes them."""

    address: str
    """As in sysfs: `0000:3b:00.0`."""
    device_class: str
    vendor: str
    device: str
    subsystem_vendor: str = ""
    subsystem_device: str = ""
    numa_node: int | None = None
    sriov_total_vfs: int | None = None
    driver: str | None = None
    """The kernel driver that is bound to it: `nvidia`, `nouveau`, `vfio-pci`."""

    @property
    def is_nvidia_gpu(self) -> bool:
        return self.vendor == NVIDIA and self.device_class in (VGA_CONTROLLER, CONTROLLER_3D)

    @property
    def is_nvswitch(self) -> bool:
        return self.vendor == NVIDIA and self.device_class == OTHER_BRIDGE

    def attributes(self) -> dict[str, str]:
        """The device as an instance of NFD's `pci.device` feature."""
        attributes = {
            "class": self.device_class,
            "vendor": self.vendor,
            "device": self.device,
            "subsystem_vendor": self.subsystem_vendor,
            "subsystem_device": self.subsystem_device,
            "sriov_totalvfs": "" if self.sriov_total_vfs is None else str(self.sriov_total_vfs),
        }
        return {name: value for name, value in attributes.items() if value}
