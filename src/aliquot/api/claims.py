"""Dynamic Resource Allocation's ResourceClaims, and the pods that use them, as far as GPUs go."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from aliquot.api.overlap import OVERLAP_ANNOTATION
from aliquot.api.pods import parse_quantity
from aliquot.core.errors import InputError
from aliquot.core.quantities import up_to_mib
from aliquot.core.shares import Amount, Share

DRIVER = "gpu.nvidia.com"
GPU_CLASS = DRIVER
MIG_CLASS = "mig.nvidia.com"
ROUTE_LABEL = "aliquot.dev/dra"
MEMORY = "memory"
COMPUTE = "compute"
NO_UNIT = "its memory comes to 1 MiB at most, since a bare number is bytes: write 3000Mi or 4Gi"


class _Part(msgspec.Struct, rename="camel", kw_only=True):
    pass


class _Result(_Part):
    request: str
    driver: str
    pool: str
    device: str
    admin_access: bool | None = None
    share_id: str | None = msgspec.field(default=None, name="shareID")
    consumed_capacity: dict[str, str | int] = {}


class _Opaque(_Part):
    driver: str
    parameters: Any = None


class _Configuration(_Part):
    requests: list[str] = []
    opaque: _Opaque | None = None


class _Allocated(_Part):
    results: list[_Result] = []
    config: list[_Configuration] = []


class _Allocation(_Part):
    devices: _Allocated = msgspec.field(default_factory=_Allocated)


class _Consumer(_Part):
    resource: str = "pods"
    name: str = ""
    uid: str = ""


class _Status(_Part):
    reserved_for: list[_Consumer] = []
    allocation: _Allocation = msgspec.field(default_factory=_Allocation)


class _Metadata(_Part):
    name: str
    namespace: str
    uid: str
    annotations: dict[str, str] = {}


class _Claim(_Part):
    metadata: _Metadata
    status: _Status = msgspec.field(default_factory=_Status)


class AllocatedDevice(NamedTuple):
    """One device that the scheduler gave to one of a claim's requests."""

    request: str
    """As a container names it, so without the choice that was made among its alternatives."""
    pool: str
    name: str
    amount: Amount | None = None
    """None where the scheduler gave the device without counting its capacity."""
    share_id: str | None = None
    admin: bool = False
    """For monitoring: it may be in use by other claims, and takes nothing from them."""
    choice: str = ""
    """`request/alternative`, where the request has several."""


def claimed_share(amount: Amount | None, capacity: int) -> Share:
    """What a claim holds of a device of `capacity` bytes. All of its memory without a cap makes it whole."""
    if amount is None or (amount.memory >= capacity and amount.compute in (0, 100)):
        return Share(capacity, 100, burst=True, whole=True)
    return Share(amount.memory, amount.compute)


class Claim(NamedTuple):
    """A ResourceClaim, reduced to what the scheduler has allocated to it from our driver."""

    uid: str
    namespace: str
    name: str
    devices: tuple[AllocatedDevice, ...]
    """Our driver's alone. None yet if the claim is not allocated."""
    configs: tuple[tuple[tuple[str, ...], Any], ...] = ()
    """The requests that each is for, or none for all, and its parameters. The class's come first."""
    pods: tuple[tuple[str, str], ...] = ()
    """The name and UID of each pod that it is reserved for."""
    overlap: str | None = None
    """Its own `aliquot.dev/overlap`, which counts for a pod that has none."""

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"


def read_claim(obj: Mapping[str, Any]) -> Claim:
    try:
        claim = msgspec.convert(obj, _Claim)
    except msgspec.ValidationError as error:
        raise InputError(f"this is not a ResourceClaim: {error}") from error
    metadata, allocated = claim.metadata, claim.status.allocation.devices
    return Claim(
        metadata.uid,
        metadata.namespace,
        metadata.name,
        tuple(_device(result) for result in allocated.results if result.driver == DRIVER),
        tuple(
            (tuple(each.requests), each.opaque.parameters)
            for each in allocated.config
            if each.opaque and each.opaque.driver == DRIVER
        ),
        tuple((each.name, each.uid) for each in claim.status.reserved_for if each.resource == "pods"),
        metadata.annotations.get(OVERLAP_ANNOTATION),
    )


def _device(result: _Result) -> AllocatedDevice:
    return AllocatedDevice(
        result.request.partition("/")[0],
        result.pool,
        result.device,
        read_capacity(result.consumed_capacity),
        result.share_id,
        bool(result.admin_access),
        result.request,
    )


def read_capacity(amounts: Mapping[str, str | int]) -> Amount | None:
    """Rounded up to MiB and to whole percent, as the scheduler does. None if it has neither."""
    if MEMORY not in amounts and COMPUTE not in amounts:
        return None
    memory, compute = (parse_quantity(amounts.get(name, 0)) for name in (MEMORY, COMPUTE))
    return Amount(up_to_mib(memory), math.ceil(compute), 1)


class ClaimUse(NamedTuple):
    """One reference to a claim, by a pod or by one of its containers."""

    claim: str
    """The ResourceClaim's name, in the pod's namespace."""
    container: str = ""
    """Empty for the pod itself, which holds its claims whether or not a container uses them."""
    request: str = ""
    """Empty for all of the claim's requests."""


def claim_uses(pod: Mapping[str, Any]) -> tuple[ClaimUse, ...]:
    """Claims of any driver. One that is yet to be made from its template is left out."""
    spec, status = pod.get("spec") or {}, pod.get("status") or {}
    entries = (*(spec.get("resourceClaims") or ()), *(status.get("resourceClaimStatuses") or ()))
    names = {each["name"]: each["resourceClaimName"] for each in entries if each.get("resourceClaimName")}
    uses = [ClaimUse(name) for name in names.values()]
    for container in (*(spec.get("initContainers") or ()), *(spec.get("containers") or ())) if names else ():
        for used in (container.get("resources") or {}).get("claims") or ():
            if used["name"] in names:
                uses.append(ClaimUse(names[used["name"]], container["name"], used.get("request", "")))
    # The scheduler makes this claim for the extended resources that a device class stands for.
    if extended := status.get("extendedResourceClaimStatus"):
        name = extended["resourceClaimName"]
        uses.append(ClaimUse(name))
        uses += [
            ClaimUse(name, each["containerName"], each["requestName"]) for each in extended["requestMappings"]
        ]
    return tuple(uses)
