"""NVIDIA's device-plugin config file, which says how a node offers its GPUs."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec

from aliquot.api.gpunode import Offer
from aliquot.api.pods import parse_quantity
from aliquot.api.requests import GPUS
from aliquot.core.errors import InputError
from aliquot.core.mps import MOST_CLIENTS, Slices
from aliquot.core.quantities import MIB, format_memory, up_to_mib
from aliquot.core.spelling import suggestion
from aliquot.documents import Document, Location, Meaning, read_documents

CONFIG_LABEL = "nvidia.com/device-plugin.config"
FRACTIONAL_REPLICAS = 10
MOST_REPLICAS = 1000

_TOO_MANY_REPLICAS = (
    f"give {MOST_REPLICAS} or less. To hand out memory, use sharing.fractional in place of a replica for "
    "each MiB, and have each pod ask for nvidia.com/gpu: 1 and its MiB as nvidia.com/gpumem"
)
_PREFIX = "nvidia.com/"
_RESOURCE = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?")
_UUID = re.compile(r"GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_PCI_ADDRESS = re.compile(r"(?:(?:0000)?([0-9a-f]{4}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")
_MIG_DEVICE = re.compile(r"[0-9]+:[0-9]+|MIG-\S+")
_MIG_RESOURCE = re.compile(r"nvidia\.com/mig-([1-8]c\.)?[1-8]g\.[0-9]+gb([-.][a-z.]+)?")


class _Section(msgspec.Struct, rename="camel", kw_only=True):
    """A part of the file as it is written. Fields of type Any are accepted and have no effect."""


class _Entry(_Section):
    name: str = GPUS
    replicas: Annotated[int, msgspec.Meta(ge=1)] | None = None
    rename: str = ""
    devices: Annotated[int, msgspec.Meta(ge=1)] | Literal["all"] | list[str] = "all"
    enforce: bool | None = None
    memory_gb: Annotated[int, msgspec.Meta(ge=1, le=1024)] | None = msgspec.field(
        default=None, name="memoryGB"
    )


class _Block(_Section):
    rename_by_default: bool = False
    fail_requests_greater_than_one: bool | None = None
    resources: list[_Entry] = []


class _Sharing(_Section):
    time_slicing: _Block | None = None
    fractional: _Block | None = None
    mps: _Block | None = None


class _PluginFlags(_Section):
    shared_devices_allocation_policy: Literal["distributed", "packed"] = "distributed"
    pass_device_specs: Any = None
    device_list_strategy: Any = None
    device_id_strategy: Any = msgspec.field(default=None, name="deviceIDStrategy")
    cdi_annotation_prefix: Any = None
    nvidia_ctk_path: Any = msgspec.field(default=None, name="nvidiaCTKPath")
    container_driver_root: Any = None


class _LabelFlags(_Section):
    no_timestamp: bool = False
    oneshot: Any = None
    sleep_interval: Any = None
    output_file: Any = None
    machine_type_file: Any = None


class _Flags(_Section):
    mig_strategy: Literal["none", "single", "mixed"] | None = None
    plugin: _PluginFlags = msgspec.field(default_factory=_PluginFlags)
    gfd: _LabelFlags = msgspec.field(default_factory=_LabelFlags)
    fail_on_init_error: Any = None
    nvidia_driver_root: Any = None
    nvidia_dev_root: Any = None
    mps_root: Any = None
    gds_enabled: Any = None
    mofed_enabled: Any = None
    gdrcopy_enabled: Any = None
    device_discovery_strategy: Any = None
    use_node_feature_api: Any = msgspec.field(default=None, name="useNodeFeatureAPI")


class _Imex(_Section):
    channel_ids: list[Annotated[int, msgspec.Meta(ge=0, le=65535)]] = msgspec.field(
        default_factory=list, name="channelIDs"
    )
    required: bool = False


class _Dra(_Section):
    set_aside: str = "0"


class _File(_Section):
    version: Literal["v1"] = "v1"
    flags: _Flags = msgspec.field(default_factory=_Flags)
    sharing: _Sharing = msgspec.field(default_factory=_Sharing)
    exclude_devices: list[str] = []
    imex: _Imex = msgspec.field(default_factory=_Imex)
    dra: _Dra = msgspec.field(default_factory=_Dra)
    resources: Any = None


@dataclass(frozen=True)
class SharingRule:
    """How some of a node's GPUs are offered."""

    offer: Offer
    resource: str = GPUS
    replicas: int = 1
    devices: int | tuple[int | str, ...] | None = None
    """How many GPUs, or which by index, UUID or `GPU:MIG`. None is all that no other rule takes."""
    enforce: bool = False
    one_per_container: bool = False
    slices: tuple[Slices, ...] = ()
    """Under MPS, where entries with `memoryGB` can give one GPU several resources."""
    set_aside: int = 0
    """Under DRA, the memory of each GPU that the ResourceSlice leaves out."""

    @property
    def sized(self) -> bool:
        return any(each.gib for each in self.slices)

    @property
    def resources(self) -> list[str]:
        return [each.resource for each in self.slices] or [*filter(None, [self.resource])]


@dataclass(frozen=True)
class Config:
    """The default offers every GPU whole."""

    rules: tuple[SharingRule, ...] = ()
    packed: bool = False
    """Whether replicas come from the busiest GPU first, and not from the least busy."""
    timestamp_label: bool = True
    warnings: tuple[str, ...] = ()
    mig_strategy: str | None = None
    mig_rules: Mapping[str, tuple[SharingRule, ...]] = field(default_factory=dict)
    """By the name that the strategy `mixed` gives the MIG devices that they share."""
    excluded: tuple[int | str, ...] = ()
    """The GPUs that are kept out of every route, by index, UUID or PCI address."""
    imex_channels: tuple[int, ...] = ()
    imex_required: bool = False
    """Whether a node that lacks one of those channels offers no GPU."""
    set_aside: int = 0
    """See `SharingRule`."""


def read_config(document: Document) -> Config:
    file = document.decode(_File, unknown="refuse-typos")
    if (keys := document.value.keys()) and not keys & set(_File.__struct_encode_fields__):
        hint = "add 'kind'" if "apiVersion" in keys else "expected 'version', 'flags' or 'sharing'"
        raise document.error((), f"this is neither a device-plugin config nor a Kubernetes object: {hint}")
    _warn_of_idle_fields(document, file, ())
    if file.sharing.fractional is None and document.node("sharing", "fractional"):
        file.sharing.fractional = _Block()
    rules = {
        **_read_block(document, file.sharing.time_slicing, Offer.TIME_SLICING),
        **_read_block(document, file.sharing.fractional, Offer.FRACTIONAL),
        **_read_block(document, file.sharing.mps, Offer.MPS),
    }
    mig_rules = _take_mig_rules(document, rules)
    _let_mps_win(document, rules)
    _check_together(document, rules)
    return Config(
        rules=tuple(rules.values()),
        packed=file.flags.plugin.shared_devices_allocation_policy == "packed",
        timestamp_label=not file.flags.gfd.no_timestamp,
        excluded=_read_excluded(document, file.exclude_devices, rules),
        imex_channels=tuple(dict.fromkeys(file.imex.channel_ids)),
        imex_required=file.imex.required,
        set_aside=_read_set_aside(document, file.dra.set_aside),
        warnings=tuple(document.warnings),
        mig_strategy=file.flags.mig_strategy,
        mig_rules=mig_rules,
    )


def _read_set_aside(document: Document, text: str) -> int:
    with suppress(InputError):
        if (size := parse_quantity(text)) == 0 or size >= MIB:
            return up_to_mib(size)
    raise document.error(("dra", "setAside"), f"{text[:64]!r} is not a size: write one such as 8Gi")


def config_from_map(name: str, data: Mapping[str, str], key: str) -> Config:
    """The config under one key of the ConfigMap `name`."""
    if key not in data:
        raise InputError(f"ConfigMap {name} has no key {key!r}: {suggestion(key, data)}")
    documents = read_documents(data[key], f"{name}[{key}]", allow_empty=True)
    if len(documents) > 1:
        raise documents[1].error((), "a second config starts here: give each a key of its own")
    return read_config(documents[0]) if documents else Config()


def explain(document: Document) -> Meaning:
    config = read_config(document)
    summary = [_sentence(rule, alone=len(config.rules) == 1) for rule in config.rules]
    if not summary:
        summary.append(f"Every GPU is offered whole, as {GPUS}.")
    elif all(rule.devices is not None for rule in config.rules):
        summary.append(f"Any other GPU goes to one container at a time, as {GPUS}.")
    for name, rules in config.mig_rules.items():
        summary += [
            f"With the MIG strategy mixed, {'every' if rule.devices is None else 'each chosen'} {name} "
            f"is offered as {rule.replicas} x {rule.resource}."
            for rule in rules
        ]
    if config.excluded:
        summary.append(f"GPU {', '.join(map(str, config.excluded))} is kept out, whatever else is said.")
    if config.set_aside:
        summary.append(f"Under DRA, {format_memory(config.set_aside)} of each GPU is not offered to claims.")
    if config.imex_channels:
        summary.append(f"GPU containers get IMEX channel {', '.join(map(str, config.imex_channels))}.")
    details = {"rules": config.rules, "packed": config.packed, "migRules": config.mig_rules}
    return Meaning(summary, details | {"excluded": config.excluded, "imexChannels": config.imex_channels})


def _sentence(rule: SharingRule, alone: bool) -> str:
    if rule.devices is None:
        which = "Every GPU" if alone else "Every other GPU"
    elif isinstance(rule.devices, int):
        which = f"Each of {rule.devices} GPU(s), lowest index first,"
    else:
        which = f"GPU {', '.join(map(str, rule.devices))}"
    if rule.offer is Offer.WHOLE:
        return f"{which} is offered whole, as {rule.resource}."
    if rule.offer is Offer.FRACTIONAL:
        how = f"is shared by up to {rule.replicas} tenants, each held to its gpumem and gpucores"
    elif rule.sized:
        gib = rule.slices[0].gib
        how = f"is shared by MPS as up to {rule.replicas} x {rule.resource}, each held to {gib} GiB"
    elif rule.offer is Offer.MPS:
        how = f"is shared by MPS as {rule.replicas} x {rule.resource}, each held to 1/{rule.replicas} of it"
    elif rule.enforce:
        how = f"is time-sliced into {rule.replicas} x {rule.resource}, each held to 1/{rule.replicas} of it"
    else:
        how = f"is time-sliced into {rule.replicas} x {rule.resource}, with no memory limit"
    return f"{which} {how}." + (" A container may ask for only one." if rule.one_per_container else "")


def _warn_of_idle_fields(document: Document, section: _Section, at: Location) -> None:
    for each in msgspec.structs.fields(section):
        value = getattr(section, each.name)
        if isinstance(value, _Section):
            _warn_of_idle_fields(document, value, (*at, each.encode_name))
        elif each.type is Any and value:
            document.warn((*at, each.encode_name), "not acted on")


def _read_block(document: Document, block: _Block | None, offer: Offer) -> dict[Location, SharingRule]:
    at: Location = ("sharing", offer.value)
    if block is None or (offer is not Offer.FRACTIONAL and not document.value["sharing"][offer.value]):
        return {}
    if not block.resources and offer is not Offer.FRACTIONAL:
        raise document.error(
            at, f"needs 'resources', a list of entries such as {{name: {GPUS}, replicas: 4}}"
        )
    rules = {}
    for position, entry in enumerate(block.resources or [_Entry()]):
        here = (*at, "resources", position)
        name = _resource_name(document, entry.name, (*here, "name"))
        if name.startswith(f"{_PREFIX}mig-") and offer is Offer.MPS:
            raise document.error((*here, "name"), "MPS does not share MIG devices: use timeSlicing for them")
        if name != GPUS and not _MIG_RESOURCE.fullmatch(name):
            hint = f"write {GPUS} or one such as {_PREFIX}mig-1g.5gb, and use 'rename' for another name"
            raise document.error((*here, "name"), f"there is no resource {name!r} to share: {hint}")
        if name != GPUS and (offer is Offer.FRACTIONAL or entry.enforce):
            document.warn(here, "not acted on: MIG devices are shared only by timeSlicing without 'enforce'")
        else:
            rules[here] = _read_entry(document, block, entry, name, offer, here)
    return rules


def _take_mig_rules(
    document: Document, rules: dict[Location, SharingRule]
) -> dict[str, tuple[SharingRule, ...]]:
    """Moves the rules for MIG devices out of `rules`, since each kind of device is shared on its own."""
    by_name: dict[str, dict[Location, SharingRule]] = {}
    for at in list(rules):
        if (node := document.node(*at, "name")) and "mig-" in (name := node.written or ""):
            by_name.setdefault(_PREFIX + name.removeprefix(_PREFIX), {})[at] = rules.pop(at)
    of_gpus = {GPUS, *(rule.resource for rule in rules.values())}
    for alike in by_name.values():
        _check_together(document, alike)
        for at, rule in alike.items():
            if rule.resource in of_gpus:
                raise document.error(
                    (*at, "rename"), f"GPUs are offered as {rule.resource}: choose another name"
                )
    return {name: tuple(alike.values()) for name, alike in by_name.items()}


def _read_entry(
    document: Document, block: _Block, entry: _Entry, name: str, offer: Offer, at: Location
) -> SharingRule:
    devices = _read_devices(document, entry, (*at, "devices"))
    if (entry.replicas or 0) > MOST_REPLICAS:
        raise document.error((*at, "replicas"), _TOO_MANY_REPLICAS)
    given = block.fail_requests_greater_than_one
    only_one = offer is Offer.MPS if given is None else given
    if entry.memory_gb and offer is not Offer.MPS:
        document.warn((*at, "memoryGB"), "not acted on: it belongs to sharing.mps")
    if offer is Offer.FRACTIONAL:
        if entry.rename or block.rename_by_default:
            where = (*at, "rename") if entry.rename else (*at[:2], "renameByDefault")
            raise document.error(where, f"fractional GPUs are always offered as {GPUS}: remove this")
        if entry.enforce is False:
            raise document.error((*at, "enforce"), "fractional shares always hold: use timeSlicing instead")
        return SharingRule(offer, GPUS, entry.replicas or FRACTIONAL_REPLICAS, devices, True, only_one)
    if entry.replicas is None:
        raise document.error(at, "'replicas' is missing: say how many containers may share a GPU")
    resource = f"{name}.shared" if block.rename_by_default and entry.replicas > 1 else name
    if entry.rename:
        resource = _resource_name(document, entry.rename, (*at, "rename"))
    if entry.replicas == 1 and not (offer is Offer.MPS and entry.memory_gb):
        return SharingRule(Offer.WHOLE, resource, devices=devices)
    if devices is not None and resource == name:
        problem = f"whole GPUs and replicas are both {name}, so a pod cannot choose: set 'rename'"
        document.warn((*at, "devices"), problem)
    if offer is not Offer.MPS:
        return SharingRule(offer, resource, entry.replicas, devices, bool(entry.enforce), only_one)
    if entry.enforce is False:
        raise document.error((*at, "enforce"), "MPS slices always hold: use timeSlicing instead")
    if entry.replicas > MOST_CLIENTS:
        raise document.error((*at, "replicas"), f"MPS serves {MOST_CLIENTS} clients on a GPU: write no more")
    slices = Slices(resource, entry.replicas, entry.memory_gb)
    return SharingRule(offer, resource, entry.replicas, devices, True, only_one, (slices,))


def _resource_name(document: Document, text: str, at: Location) -> str:
    bare = text.removeprefix(_PREFIX)
    if not _RESOURCE.fullmatch(bare) or len(_PREFIX + bare) > 63:
        rule = f"write {_PREFIX} and then letters, digits, '-', '_' or '.', 63 characters in all at most"
        raise document.error(at, f"{text!r} is not a resource name: {rule}")
    if bare in ("gpumem", "gpumem-percentage", "gpucores", "priority"):
        raise document.error(at, f"{text!r} is how pods size a fractional share: choose another name")
    return _PREFIX + bare


def _read_devices(document: Document, entry: _Entry, at: Location) -> int | tuple[int | str, ...] | None:
    if not isinstance(entry.devices, list):
        return None if entry.devices == "all" else entry.devices
    if not entry.devices:
        raise document.error(at, "names no GPU: list some, or write 'all'")
    devices: list[int | str] = []
    for position, text in enumerate(entry.devices):
        if (card := _card(text)) is not None:
            devices.append(card)
        elif _MIG_DEVICE.fullmatch(text):
            devices.append(text[:4] + text[4:].lower())
        else:
            raise document.error((*at, position), f"{text!r} is not a GPU: give an index or a GPU-... UUID")
    return tuple(dict.fromkeys(devices))


def _card(text: str) -> int | str | None:
    if re.fullmatch(r"[0-9]{1,4}", text):
        return int(text)
    return "GPU-" + text[4:].lower() if _UUID.fullmatch(text) else None


def _read_excluded(
    document: Document, texts: list[str], rules: dict[Location, SharingRule]
) -> tuple[int | str, ...]:
    shared = {name for rule in rules.values() if isinstance(rule.devices, tuple) for name in rule.devices}
    names: dict[int | str, None] = {}
    for position, text in enumerate(texts):
        at, address = ("excludeDevices", position), _PCI_ADDRESS.fullmatch(text.lower())
        if (name := f"{address[1] or '0000'}:{address[2]}" if address else _card(text)) is None:
            raise document.error(at, f"{text!r} is not a GPU: give an index, a GPU-... UUID or a PCI address")
        if name in shared:
            raise document.error(at, f"GPU {name} is also among the 'devices' to share: remove one of them")
        names[name] = None
    return tuple(names)


def _let_mps_win(document: Document, rules: dict[Location, SharingRule]) -> None:
    """Where both blocks would take every GPU, MPS wins over time-slicing, as in NVIDIA's plugin."""
    if any(rule.offer is Offer.MPS and rule.devices is None for rule in rules.values()):
        for at, rule in list(rules.items()):
            if rule.offer is Offer.TIME_SLICING and rule.devices is None:
                document.warn(at, "not acted on: sharing.mps takes these GPUs")
                del rules[at]


def _check_mps_names(document: Document, rules: dict[Location, SharingRule]) -> None:
    """A pod must get the same kind of thing whichever of a resource's devices the kubelet picks."""
    kinds: dict[str, list[int | None]] = {}
    for at, rule in rules.items():
        kind = [each.gib for each in rule.slices]
        if kinds.setdefault(rule.resource, kind) != kind:
            problem = f"an earlier entry offers {rule.resource} in another way or size"
            raise document.error(at, f"{problem}: set 'rename' on one of them")


def _check_together(document: Document, rules: dict[Location, SharingRule]) -> None:
    fractional = any(rule.offer is Offer.FRACTIONAL for rule in rules.values())
    taken: set[int | str | None] = set()
    sized: set[int | str | None] = set()
    enforced: dict[str, bool] = {}
    for at, rule in rules.items():
        claimed = (
            {None} if rule.devices is None else set() if isinstance(rule.devices, int) else {*rule.devices}
        )
        if twice := claimed & (taken if rule.sized else taken | sized):
            which = "every GPU" if None in twice else f"GPU {twice.pop()}"
            raise document.error(at, f"an earlier entry already takes {which}: give each its own 'devices'")
        (sized if rule.sized else taken).update(claimed)
        if fractional and rule.offer is not Offer.FRACTIONAL and rule.resource == GPUS:
            raise document.error(at, f"fractional sharing already uses {GPUS} on this node: set 'rename'")
        if (
            rule.offer is Offer.TIME_SLICING
            and enforced.setdefault(rule.resource, rule.enforce) != rule.enforce
        ):
            raise document.error(at, f"{rule.resource} is both enforced and not: set 'rename' on one entry")
    _check_mps_names(document, rules)
