"""What a claim asks for before it is allocated, for the webhook, `aliquot check`, `status` and `why`."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

import msgspec

from aliquot.api.claim_configs import ShareConfig, idle_setting, read_config
from aliquot.api.claims import COMPUTE, DRIVER, GPU_CLASS, MEMORY, MIG_CLASS, NO_UNIT, read_capacity
from aliquot.api.pods import parse_quantity
from aliquot.core.errors import InputError
from aliquot.core.quantities import MIB, format_memory, percent_advice
from aliquot.core.shares import Amount, Request
from aliquot.core.spelling import closest, suggestion
from aliquot.documents import Document, Location, Meaning

_MEMORY_BOUND = re.compile(
    r"""device\.capacity\[['"]gpu\.nvidia\.com['"]\]\.memory\.(\w+)\(quantity\(['"](.{1,64})['"]\)\)(.*)"""
)
_ABOVE = {"compareTo>=0": 0, "compareTo==0": 0, "compareTo>-1": 0, "compareTo>0": 1, "isGreaterThan": 1}
_SOLD_AS_GIB = (8, 12, 16, 20, 24, 32, 40, 48, 80, 96)
_NO_MEMORY = {"requests": {MEMORY: "0"}}


class _Capacity(msgspec.Struct):
    requests: dict[str, str] = {}


class _Exactly(msgspec.Struct, rename="camel"):
    device_class_name: str = ""
    allocation_mode: str = "ExactCount"
    count: Annotated[int, msgspec.Meta(ge=0)] = 1
    selectors: list[Any] = []
    capacity: _Capacity = msgspec.field(default_factory=_Capacity)
    admin_access: Any = None
    tolerations: Any = None


class _Alternative(_Exactly):
    name: str = ""


class _Request(msgspec.Struct, rename="camel"):
    name: str
    exactly: _Exactly = msgspec.field(default_factory=_Exactly)
    first_available: list[_Alternative] = []


class _Opaque(msgspec.Struct):
    driver: str = ""
    parameters: Any = None


class _Config(msgspec.Struct):
    requests: Any = None
    opaque: _Opaque = msgspec.field(default_factory=_Opaque)


class _Devices(msgspec.Struct):
    requests: list[_Request] = []
    config: list[_Config] = []
    constraints: list[dict[str, Any]] = []


class ClaimRequest(NamedTuple):
    """One request, or one alternative of a request, for our GPUs or MIG devices."""

    mig: bool
    asked: Request
    """Its `gpus` is 0 for all that the node has."""
    selective: bool
    admin: bool = False
    """For monitoring: it reaches devices whoever has them, and books nothing."""
    least_memory: int = 0
    """The capacity in bytes that its selectors ask a device to have."""

    @property
    def is_share(self) -> bool:
        return not (self.mig or self.admin) and not (self.asked.all_memory and self.asked.compute in (0, 100))

    def describe(self) -> str:
        asked = self.asked
        count = asked.gpus or "all of a node's"
        unchecked = ", with selectors that only the scheduler checks" if self.selective else ""
        if self.admin:
            kind = "MIG device" if self.mig else "GPU"
            return f"admin access to {count} {kind}(s), booking nothing{unchecked}"
        if self.mig:
            return f"{count} MIG device(s){unchecked}"
        memory = "all of the memory" if asked.all_memory else f"{asked.memory // MIB} MiB"
        cores = f" and {asked.compute} cores" if asked.compute else ""
        return f"{memory}{cores} on {count} GPU(s){unchecked}"

    def details(self) -> dict[str, object]:
        """For `aliquot check --json`."""
        return {
            "mig": self.mig,
            "devices": self.asked.gpus,
            "memory_mib": None if self.asked.all_memory else self.asked.memory // MIB,
            "cores": self.asked.compute,
            "selective": self.selective,
            "admin": self.admin,
        }


def _read(exactly: _Exactly) -> ClaimRequest | None:
    if exactly.device_class_name not in (GPU_CLASS, MIG_CLASS):
        return None
    capacity = exactly.capacity.requests
    amount = read_capacity(capacity) or Amount()
    count = 0 if exactly.allocation_mode == "All" else exactly.count or 1
    asked = Request(count, amount.memory, 0 if MEMORY in capacity else 100, amount.compute, burst=False)
    mig, least = exactly.device_class_name == MIG_CLASS, max(map(_least_memory, exactly.selectors), default=0)
    return ClaimRequest(mig, asked, bool(exactly.selectors), exactly.admin_access is True, least)


def _least_memory(selector: Any) -> int:
    """Reads the forms that NVIDIA's examples use. Any other expression is left to the scheduler."""
    cel = selector.get("cel") if isinstance(selector, dict) else None
    text = re.sub(r"\s", "", str(cel.get("expression", "")) if isinstance(cel, dict) else "")
    least = 0
    for term in () if "||" in text or "?" in text else text.split("&&"):
        if (match := _MEMORY_BOUND.fullmatch(term)) and (
            above := _ABOVE.get(match[1] + match[3])
        ) is not None:
            with suppress(InputError):
                least = max(least, int(parse_quantity(match[2])) + above)
    return least


def read_requests(claim: dict[str, Any]) -> list[ClaimRequest]:
    """Of a claim from the API server, those that name one of our two classes and offer no alternatives."""
    devices = msgspec.convert(claim["spec"].get("devices") or {}, _Devices)
    return [request for each in devices.requests if (request := _read(each.exactly))]


def _devices_at(document: Document) -> Location:
    return ("spec", "devices") if document.kind == "ResourceClaim" else ("spec", "spec", "devices")


def _each_request(document: Document) -> Iterator[tuple[str, _Exactly, Location]]:
    """An alternative goes by `request/alternative`, as in an allocation."""
    at = _devices_at(document)
    for index, each in enumerate(document.decode(_Devices, at, unknown="ignore").requests):
        place = (*at, "requests", index)
        if not each.first_available:
            yield each.name, each.exactly, (*place, "exactly")
        for number, alternative in enumerate(each.first_available):
            yield f"{each.name}/{alternative.name}", alternative, (*place, "firstAvailable", number)


def requests_with_capacity(document: Document) -> list[tuple[str, str]]:
    """The name and the class of each request of a claim or a template that asks for an amount."""
    requests = _each_request(document)
    return [
        (name, each.device_class_name)
        for name, each, _ in requests
        if each.capacity.requests and not each.admin_access
    ]


def monitor_patch(document: Document) -> list[dict[str, Any]]:
    """Has each request with admin access ask for no memory.

    The scheduler checks even those against what is left of a card, and by default they ask for all of it.
    """
    return [
        {"op": "add", "path": "/" + "/".join(map(str, (*place, "capacity"))), "value": _NO_MEMORY}
        for _, each, place in _each_request(document)
        if each.admin_access is True and each.device_class_name == GPU_CLASS and not each.capacity.requests
    ]


def check_claim(document: Document, own_classes: Collection[str]) -> dict[str, ClaimRequest]:
    """The requests for our two classes, by name. Raises InputError for a mistake in a claim or a template.

    Amounts are checked for `own_classes` too, which an admin has made for our devices.
    """
    at, requests = _devices_at(document), {}
    devices = document.decode(_Devices, at, unknown="ignore")
    distinct = any("distinctAttribute" in each for each in devices.constraints)
    for name, exactly, place in _each_request(document):
        if exactly.device_class_name in (GPU_CLASS, MIG_CLASS, *own_classes) and not exactly.admin_access:
            for capacity, text in exactly.capacity.requests.items():
                if problem := _problem(exactly.device_class_name, capacity, text):
                    raise document.error((*place, "capacity", "requests", capacity), problem)
        if request := _read(exactly):
            requests[name] = request
            if (gib := request.least_memory >> 30) in _SOLD_AS_GIB and request.least_memory % (1 << 30) <= 1:
                document.warn(
                    (*place, "selectors"),
                    f"a card that is sold as {gib} GB lists less than {gib}Gi, since the driver keeps some "
                    f"(an A100 of 40 GB lists 40442Mi): to take it in, write {gib * 9 // 10}Gi",
                )
            if request.asked.gpus > 1 and request.asked.memory and not request.mig and not distinct:
                document.warn(
                    (*place, "count"),
                    "Kubernetes may put these shares on one card: for a card each, add "
                    f"constraints: [{{distinctAttribute: {DRIVER}/uuid}}]",
                )
    for index, config in enumerate(devices.config):
        try:
            if config.opaque.driver == DRIVER and (
                idle := idle_setting(read_config(config.opaque.parameters))
            ):
                document.warn((*at, "config", index), idle)
        except InputError as error:
            raise document.error((*at, "config", index), str(error)) from None
    for name, request in requests.items():
        index, limit = _memory_limit(name, devices.config)
        if 0 < limit < request.asked.memory:
            raise document.error(
                (*at, "config", index),
                f"memoryLimit is {format_memory(limit)}, and request {name} books "
                f"{format_memory(request.asked.memory)}: raise the limit, or book less",
            )
    return requests


def _memory_limit(request: str, configs: list[_Config]) -> tuple[int, int]:
    """The place of the last config that gives the request a memory limit, and that limit or 0."""
    for index, config in reversed(list(enumerate(configs))):
        named = config.requests if isinstance(config.requests, list) else []
        if config.opaque.driver == DRIVER and (
            not named or request in named or request.partition("/")[0] in named
        ):
            read = read_config(config.opaque.parameters)
            if isinstance(read, ShareConfig) and read.limit_in_bytes:
                return index, read.limit_in_bytes
    return 0, 0


def _problem(device_class: str, capacity: str, text: str) -> str | None:
    if device_class == MIG_CLASS and capacity == COMPUTE:
        return f"a MIG device goes to one claim, whole: drop {COMPUTE}, or ask for {GPU_CLASS}"
    if device_class == GPU_CLASS and capacity not in (MEMORY, COMPUTE):
        return f"a GPU has no capacity {capacity!r}: {suggestion(capacity, [MEMORY, COMPUTE])}"
    try:
        value = parse_quantity(text)
    except InputError:
        fix = {COMPUTE: percent_advice(text), MEMORY: "write a size such as 3000Mi or 4Gi"}
        return f"{text[:64]!r} is not a quantity: {fix.get(capacity, 'write a whole number')}"
    if capacity == COMPUTE and (value.denominator != 1 or not 0 <= value <= 100):
        return f"{COMPUTE} is a whole percentage of each GPU, from 0 to 100: {percent_advice(value)}"
    return NO_UNIT if capacity == MEMORY and value <= MIB else None


def explain(document: Document) -> Meaning:
    at = _devices_at(document)
    if document.node(*at) is None:
        raise document.error(at, "this is missing")
    version = document.node("apiVersion")
    # Before v1beta2 a request had no `exactly`, and held those fields itself.
    if not (version and str(version.value).endswith(("v1beta1", "v1alpha3"))):
        _check_keys(document)
    requests = check_claim(document, ())
    for name, exactly, place in _each_request(document):
        if name in requests:
            continue
        if meant := closest(exactly.device_class_name, [GPU_CLASS, MIG_CLASS], likeness=0.92):
            document.warn((*place, "deviceClassName"), f"it was not checked: did you mean {meant!r}?")
        else:
            document.warn(place, f"it does not ask for {GPU_CLASS} or {MIG_CLASS}, so it was not checked")
    summary = [f"Request {name} asks for {request.describe()}." for name, request in requests.items()]
    return Meaning(summary, {name: request.details() for name, request in requests.items()})


def _check_keys(document: Document) -> None:
    """Kubernetes may drop a key that it does not know, and the claim would then take a whole GPU."""
    document.decode(_Devices, _devices_at(document), unknown="refuse-typos")
    for _, _, place in _each_request(document):
        node = document.node(*place, "capacity")
        for key in node.value if node and isinstance(node.value, dict) else ():
            if key != "requests":
                raise document.error((*place, "capacity", key), "unknown key: amounts go under 'requests'")
