"""What the kernel shows of a simulated card that is set aside for virtual machines."""

import shutil
import uuid
from pathlib import Path

from aliquot.sim.hardware import PCI_DEVICES, Card, link, make_device_file, write_files

DRIVER = "vfio-pci"
_MISC_MAJOR = 10
_VFIO_MAJOR = 240
_CONTAINER_MINOR = 196
_FIRST_VGPU_GROUP = 1000


def _add_group(root: Path, device: Path, group: int) -> None:
    link(device / "iommu_group", f"/sys/kernel/iommu_groups/{group}")
    (root / "dev/vfio").mkdir(parents=True, exist_ok=True)
    make_device_file(root / "dev/vfio/vfio", _MISC_MAJOR, _CONTAINER_MINOR)
    make_device_file(root / f"dev/vfio/{group}", _VFIO_MAJOR, group)


def bind(root: Path, card: Card) -> None:
    device = root / PCI_DEVICES / card.pci_address
    link(device / "driver", f"../../drivers/{DRIVER}")
    _add_group(root, device, card.pci_bus)


def is_bound(root: Path, card: Card) -> bool:
    driver = root / PCI_DEVICES / card.pci_address / "driver"
    return driver.is_symlink() and driver.readlink().name == DRIVER


def add_vgpu(root: Path, card: Card, type_name: str) -> None:
    device, name = root / PCI_DEVICES / card.pci_address, str(uuid.uuid4())
    kind = f"mdev_supported_types/nvidia-{sum(type_name.encode())}"
    write_files(device / kind, {"name": type_name, "device_api": DRIVER})
    (device / kind / "devices").mkdir(exist_ok=True)
    (device / name).mkdir()
    link(device / kind / "devices" / name, f"../../../{name}")
    link(device / name / "mdev_type", f"../{kind}")
    _add_group(root, device / name, _FIRST_VGPU_GROUP + len([*(root / PCI_DEVICES).glob("*/*/mdev_type")]))


def clear(root: Path, card: Card) -> None:
    """Undo `bind` and `add_vgpu`."""
    device = root / PCI_DEVICES / card.pci_address
    if is_bound(root, card):
        (device / "driver").unlink()
    for group in [*device.glob("iommu_group"), *device.glob("*/iommu_group")]:
        (root / "dev/vfio" / group.readlink().name).unlink(missing_ok=True)
    for folder in [device / "mdev_supported_types", *(kind.parent for kind in device.glob("*/mdev_type"))]:
        shutil.rmtree(folder, ignore_errors=True)
