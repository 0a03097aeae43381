"""What a claim asks for before it is allocated, for `aliquot check`, `status` and `why`."""

from typing import Annotated, Any, NamedTuple

import msgspec

from aliquot.core.claim_configs import idle_setting, read_config
from aliquot.core.claims import COMPUTE, DRIVER, GPU_CLASS, MEMORY, MIG_CLASS, NO_UNIT, read_capacity
from aliquot.core.documents import Document, Location, Meaning, suggestion
from aliquot.core.errors import InputError


class _Capacity(msgspec.Struct):
    requests: dict[str, str] = {}


class _Exactly(msgspec.Struct, rename="camel"):
    device_class_name: str = ""
    allocation_mode: str = "ExactCount"
    count: Annotated[int, msgspec.Meta(ge=0)] = 1
    selectors: list[Any] = []
    capacity: _Capacity = msgspec.field(default_factory=_Capacity)


class _Request(msgspec.Struct):
    name: str
    exactly: _Exactly = msgspec.field(default_factory=_Exactly)


class _Opaque(msgspec.Struct):
    driver: str = ""
    parameters: Any = None


class _Config(msgspec.Struct):
    opaque: _Opaque = msgspec.field(default_factory=_Opaque)


class _Devices(msgspec.Struct):
    requests: list[_Request] = []
    config: list[_Config] = []


class ClaimRequest(NamedTuple):
    mig: bool
    devices: int
    """0 for all that the node has."""
    memory_mib: int | None
    """None takes all of it."""
    cores: int
    selective: bool

    def describe(self) -> str:
        count = self.devices or "all of a node's"
        unchecked = ", with selectors that only the scheduler checks" if self.selective else ""
        if self.mig:
            return f"{count} MIG device(s){unchecked}"
        memory = "all of the memory" if self.memory_mib is None else f"{self.memory_mib} MiB"
        cores = f" and {self.cores} cores" if self.cores else ""
        return f"{memory}{cores} on {count} GPU(s){unchecked}"


def _read(exactly: _Exactly) -> ClaimRequest | None:
    if exactly.device_class_name not in (GPU_CLASS, MIG_CLASS):
        return None
    memory, cores = read_capacity(exactly.capacity.requests)
    count = 0 if exactly.allocation_mode == "All" else exactly.count
    return ClaimRequest(
        exactly.device_class_name == MIG_CLASS, count, memory, cores or 0, bool(exactly.selectors)
    )


def read_requests(claim: dict[str, Any]) -> list[ClaimRequest]:
    """Of a claim from the API server, those that name one of our two classes and offer no alternatives."""
    devices = msgspec.convert(claim["spec"].get("devices") or {}, _Devices)
    return [request for each in devices.requests if (request := _read(each.exactly))]


def _check(exactly: _Exactly) -> ClaimRequest | None:
    request = _read(exactly)
    if request and request.mig and COMPUTE in exactly.capacity.requests:
        raise InputError(f"a MIG device goes to one claim, whole: drop {COMPUTE}, or ask for {GPU_CLASS}")
    if request is None or request.mig:
        return request
    for name in exactly.capacity.requests.keys() - {MEMORY, COMPUTE}:
        raise InputError(f"a GPU has no capacity {name!r}: {suggestion(name, [MEMORY, COMPUTE])}")
    if not 0 <= request.cores <= 100:
        raise InputError(f"{COMPUTE} is a percentage of each GPU, so it goes from 0 to 100")
    if request.memory_mib is not None and request.memory_mib <= 1:
        raise InputError(NO_UNIT)
    return request


def explain(document: Document) -> Meaning:
    at: Location = ("spec", "devices") if document.kind == "ResourceClaim" else ("spec", "spec", "devices")
    if document.node(*at) is None:
        raise document.error(at, "this is missing")
    devices, requests = document.decode(_Devices, at, unknown="ignore"), {}
    place = at
    try:
        for index, each in enumerate(devices.requests):
            place = (*at, "requests", index)
            if request := _check(each.exactly):
                requests[each.name] = request
            else:
                document.warn(
                    place, f"it does not ask for exactly {GPU_CLASS} or {MIG_CLASS}, so it was not checked"
                )
        for index, config in enumerate(devices.config):
            place = (*at, "config", index)
            if config.opaque.driver == DRIVER and (
                idle := idle_setting(read_config(config.opaque.parameters))
            ):
                document.warn(place, idle)
    except InputError as error:
        raise document.error(place, str(error)) from None
    summary = [f"Request {name} asks for {request.describe()}." for name, request in requests.items()]
    return Meaning(summary, {name: request._asdict() for name, request in requests.items()})
