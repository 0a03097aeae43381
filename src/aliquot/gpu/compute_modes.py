"""Whether any process may open a GPU, or only one, such as an MPS server. Changing it needs root."""

from collections.abc import Iterable

import pynvml

from aliquot.gpu.nvml import NVML, translated


def in_default_mode(nvml: NVML, uuids: Iterable[str]) -> list[str]:
    with translated("read the compute mode"):
        modes = {uuid: pynvml.nvmlDeviceGetComputeMode(nvml.handle(uuid)) for uuid in uuids}
    return [uuid for uuid, mode in modes.items() if mode == pynvml.NVML_COMPUTEMODE_DEFAULT]


def set_exclusive(nvml: NVML, uuid: str, exclusive: bool) -> None:
    mode = pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS if exclusive else pynvml.NVML_COMPUTEMODE_DEFAULT
    with translated(f"set the compute mode of {uuid}"):
        pynvml.nvmlDeviceSetComputeMode(nvml.handle(uuid), mode)
