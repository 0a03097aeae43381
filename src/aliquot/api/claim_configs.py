"""The opaque configs that a claim or its class can carry for our driver: NVIDIA's two kinds, and ours."""

from contextlib import suppress
from typing import Any, Literal

import msgspec

from aliquot.api.claims import DRIVER, AllocatedDevice, Claim
from aliquot.api.pods import parse_quantity
from aliquot.core.errors import InputError
from aliquot.core.quantities import MIB, format_memory, up_to_mib
from aliquot.core.shares import Priority, Share


class _Config(msgspec.Struct, tag_field="kind", rename="camel", kw_only=True):
    pass


class ShareConfig(_Config, tag=True, forbid_unknown_fields=True):
    """The parts of a share that are not booked. What it leaves out stays as an earlier one set it."""

    api_version: Literal["aliquot.dev/v1alpha1"]
    burst: bool | None = None
    priority: Priority | None = None
    memory_limit: str | None = None
    """What the claim may allocate on each GPU, of which the part above its `memory` can be swapped."""

    @property
    def limit_in_bytes(self) -> int:
        """0 if it names none."""
        if self.memory_limit is None:
            return 0
        with suppress(InputError):
            if (size := parse_quantity(self.memory_limit)) >= MIB:
                return up_to_mib(size)
        raise InputError(f"memoryLimit is {self.memory_limit[:64]!r}: write a size such as 3000Mi or 16Gi")


class _TimeSlicing(msgspec.Struct):
    interval: Literal["Default", "Short", "Medium", "Long"] = "Default"


class _Sharing(msgspec.Struct, rename="camel"):
    strategy: Literal["TimeSlicing", "MPS"] = "TimeSlicing"
    time_slicing_config: _TimeSlicing | None = None


class GpuConfig(_Config, tag=True):
    """NVIDIA's config for a GPU. It is accepted, and `idle_setting` names what has no effect."""

    api_version: Literal["resource.nvidia.com/v1beta1"]
    sharing: _Sharing | None = None


class MigDeviceConfig(GpuConfig, tag=True):
    """NVIDIA's config for a MIG device, which is read like that for a GPU."""


def read_config(parameters: Any) -> ShareConfig | GpuConfig:
    try:
        config: ShareConfig | GpuConfig = msgspec.convert(
            parameters, ShareConfig | GpuConfig | MigDeviceConfig
        )
    except msgspec.ValidationError as error:
        raise InputError(
            f"a config for {DRIVER} is wrong ({error}): use a ShareConfig of aliquot.dev/v1alpha1 with "
            "burst, priority (high, normal or low) and memoryLimit (a size such as 16Gi), or a GpuConfig "
            "of resource.nvidia.com/v1beta1"
        ) from error
    if isinstance(config, ShareConfig):
        _ = config.limit_in_bytes  # raises if it is no size
    return config


def settings_for(claim: Claim, device: AllocatedDevice) -> tuple[bool, Priority, int]:
    """Burst, priority and the memory limit, as the claim's configs set them. Raises InputError."""
    burst, priority, limit = False, Priority.NORMAL, 0
    for requests, parameters in claim.configs:
        config = read_config(parameters)
        if isinstance(config, ShareConfig) and (
            not requests or {device.request, device.choice} & {*requests}
        ):
            burst = burst if config.burst is None else config.burst
            priority = config.priority or priority
            limit = config.limit_in_bytes or limit
    return burst, priority, limit


def configured(share: Share, claim: Claim, device: AllocatedDevice) -> Share:
    """The amounts that were allocated of `device`, with what the claim's configs add. Raises InputError."""
    burst, priority, limit = settings_for(claim, device)
    if limit and not 0 < share.memory_request <= limit:
        raise InputError(
            f"memoryLimit is {format_memory(limit)}, and the claim books "
            f"{format_memory(share.memory_request)}: ask for less memory than the limit"
        )
    swappable = limit and limit - share.memory_request
    return msgspec.structs.replace(share, burst=burst, priority=priority, swappable=swappable)


def idle_setting(config: ShareConfig | GpuConfig) -> str | None:
    """A warning about a setting of NVIDIA's driver that has no effect here, if the config has one."""
    if isinstance(config, ShareConfig) or config.sharing is None:
        return None
    if config.sharing.strategy == "MPS":
        return "sharing.strategy MPS and its limits have no effect: ask for memory and compute instead"
    if (config.sharing.time_slicing_config or _TimeSlicing()).interval != "Default":
        return "timeSlicingConfig.interval has no effect: the driver's own time slice applies"
    return None
