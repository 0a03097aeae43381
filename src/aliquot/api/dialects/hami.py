"""Reading a pod's request from the resources and annotations that HAMi's users write."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache

from aliquot.api.memory_limits import BYTES_FROM, LIMIT_ANNOTATION, memory_in_mib, with_limits
from aliquot.api.overlap import OVERLAP_ANNOTATION, as_members, group_in, read_overlap
from aliquot.api.pods import Container, Pod, Quantity
from aliquot.api.requests import (
    GPUS,
    Defaults,
    PodRequest,
    RequestError,
    Selector,
    check_container_count,
    host_request,
)
from aliquot.core.errors import InputError
from aliquot.core.quantities import MIB, percent_advice
from aliquot.core.shares import Priority, Request

MEMORY = "nvidia.com/gpumem"
MEMORY_PERCENT = "nvidia.com/gpumem-percentage"
CORES = "nvidia.com/gpucores"
PRIORITY = "nvidia.com/priority"
SHARE_RESOURCES = (MEMORY, MEMORY_PERCENT, CORES, PRIORITY)

CORE_POLICY_VARIABLE = "GPU_CORE_UTILIZATION_POLICY"
NODE_POLICY = "hami.io/node-scheduler-policy"
GPU_POLICY = "hami.io/gpu-scheduler-policy"
SCORING_WEIGHTS = "hami.io/device-scoring-weights"
USE_TYPE = "nvidia.com/use-gputype"
NO_USE_TYPE = "nvidia.com/nouse-gputype"
USE_UUID = "nvidia.com/use-gpuuuid"
NO_USE_UUID = "nvidia.com/nouse-gpuuuid"
NUMA_BIND = "nvidia.com/numa-bind"
MODE = "nvidia.com/vgpu-mode"
SELECTORS = (USE_TYPE, NO_USE_TYPE, USE_UUID, NO_USE_UUID)
ANNOTATIONS = (
    *SELECTORS,
    NUMA_BIND,
    MODE,
    NODE_POLICY,
    GPU_POLICY,
    SCORING_WEIGHTS,
    LIMIT_ANNOTATION,
    OVERLAP_ANNOTATION,
)

_NO_DEFAULTS = Defaults()
_NODE_POLICIES = ("binpack", "spread")
_GPU_POLICIES = ("binpack", "spread", "numa", "topology-aware", "mutex")
_MODEL_NUMBER = r"\b[A-Z]{1,2}[0-9]{1,4}[A-Z]?\b"
_TWO_MODELS = re.compile(rf"({_MODEL_NUMBER})[\s/]+(?={_MODEL_NUMBER})", re.IGNORECASE)
_UUID = re.compile(r"(?:GPU-)?([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})", re.IGNORECASE)


_selector = lru_cache(maxsize=256)(Selector)
"""Most pods have the same one, and the controller keeps very many."""


def read_request(pod: Pod, defaults: Defaults = _NO_DEFAULTS) -> PodRequest | None:
    """None for a pod that asks for no GPU. Raises InputError, with the fix, for one that asks wrongly."""
    containers = {
        container.name: request
        for container in pod.all_containers
        if (request := read_container(container, defaults))
    }
    if not containers:
        return None
    check_container_count(len(pod.all_containers))
    stages = (tuple(name for name in stage if name in containers) for stage in pod.stages())
    notes = pod.metadata.annotations
    _check_mode(notes)
    cpu_milli, host_memory_mib = host_request(pod)
    overlap = read_overlap(notes)
    containers = as_members(with_limits(containers, notes), overlap)
    joins = overlap and any(each.server_memory for each in containers.values())
    return PodRequest(
        containers=tuple(containers.items()),
        stages=tuple(stage for stage in stages if stage),
        bare=not any(asks_for_share(container) for container in pod.all_containers),
        selector=_selector(
            types=_models(notes, USE_TYPE),
            not_types=_models(notes, NO_USE_TYPE),
            uuids=read_uuids(notes.get(USE_UUID, "")),
            not_uuids=read_uuids(notes.get(NO_USE_UUID, "")),
        ),
        one_numa_node=_boolean(notes, NUMA_BIND),
        node_policy=next(iter(_policies(notes, NODE_POLICY, _NODE_POLICIES)), ""),
        gpu_policies=_policies(notes, GPU_POLICY, _GPU_POLICIES),
        weights=_weights(notes),
        cpu_milli=cpu_milli,
        host_memory_mib=host_memory_mib,
        group=group_in(pod.metadata.namespace, overlap) if joins else "",
    )


def asks_for_share(container: Container) -> bool:
    resources = container.resources
    return any(name in resources.limits or name in resources.requests for name in SHARE_RESOURCES)


def read_container(container: Container, defaults: Defaults) -> Request | None:
    if container.asked(GPUS) is None and not asks_for_share(container):
        return None
    gpus, percent, cores, rank = (
        _whole_number(container, name) for name in (GPUS, MEMORY_PERCENT, CORES, PRIORITY)
    )
    memory = memory_in_mib(_whole_number(container, MEMORY) or 0)
    where = f"container {container.name!r}"
    if percent is not None and percent > 100:
        problem = f"{where}: {MEMORY_PERCENT} is {percent}: give 1 to 100, or use {MEMORY} for MiB"
        raise RequestError(problem, MEMORY_PERCENT, container.name)
    if gpus == 0 and (memory or percent or cores):
        problem = f"{where} asks for a share of 0 GPUs: set {GPUS} to 1, or remove the share"
        raise RequestError(problem, GPUS, container.name)
    if gpus is None and (memory or percent or cores):
        gpus = defaults.gpus
        if not gpus:
            raise InputError(f"{where} does not say how many GPUs its share is on: add {GPUS}: 1")
    if not gpus:
        return None
    if cores is None and not memory and percent in (None, 100) and container.asked(MEMORY) is None:
        cores, percent = 100, 100
    return Request(
        gpus=gpus,
        memory=memory * MIB or (0 if percent else defaults.memory),
        memory_percent=100 if memory else percent or 100,
        compute=min(defaults.compute if cores is None else cores, 100),
        burst=not (defaults.force or forces_cap(container)),
        priority=priority_of(rank),
    )


def priority_of(rank: Quantity | None) -> Priority:
    return Priority.NORMAL if rank in (None, 1) else Priority.HIGH if rank == 0 else Priority.LOW


def forces_cap(container: Container) -> bool:
    return container.variable(CORE_POLICY_VARIABLE).lower() == "force"


def _whole_number(container: Container, resource: str) -> int | None:
    value = container.asked(resource)
    if value is None:
        return None
    if resource == MEMORY and value >= BYTES_FROM:
        return math.ceil(value)
    if value < 0 or value.denominator != 1:
        problem = f"{resource} cannot be {float(value):g}: {advice(resource, value)}"
        raise RequestError(f"container {container.name!r}: {problem}", resource, container.name)
    return int(value)


def advice(resource: str, typed: str | Quantity) -> str:
    """What to write in place of a wrong amount of `nvidia.com/gpu` or of one of `SHARE_RESOURCES`."""
    if resource == GPUS:
        return f"for part of a card, set it to 1 and add {MEMORY_PERCENT}: 50 or {MEMORY}: 4Gi"
    if resource == PRIORITY:
        return "write 0 for high, 1 for normal or 2 for low"
    if resource != MEMORY:
        return percent_advice(typed)
    if typed.strip().endswith("%") if isinstance(typed, str) else 0 < typed < 1:
        return f"for part of the card, use {MEMORY_PERCENT} and {percent_advice(typed)}"
    return "give MiB, such as 3000, or a size such as 1.5Gi"


def _listed(notes: Mapping[str, str], key: str) -> tuple[str, ...]:
    if key not in notes:
        return ()
    return tuple(word for part in re.split("[,;|\n\uff0c\uff1b\u3001]", notes[key]) if (word := part.strip()))


def _models(notes: Mapping[str, str], key: str) -> tuple[str, ...]:
    """No model has two numbers in a row, so `A10 T4` names two of them. `A100 80GB` names one."""
    return tuple(name for part in _listed(notes, key) for name in _TWO_MODELS.sub(r"\1,", part).split(","))


def read_uuids(text: str) -> tuple[str, ...]:
    """A list of cards, each spelt as the driver does, so that none is missed for its case or its prefix."""
    words = re.findall(r"[^\s,;|\uff0c\uff1b\u3001]+", text) if text else ()
    return tuple(f"GPU-{match[1].lower()}" if (match := _UUID.fullmatch(word)) else word for word in words)


def _boolean(notes: Mapping[str, str], key: str) -> bool:
    text = notes.get(key, "").strip().lower()
    if text not in ("", "0", "f", "false", "1", "t", "true"):
        raise RequestError(f'annotation {key} is {notes[key]!r}: write "true" or "false"', key)
    return text in ("1", "t", "true")


def _policies(notes: Mapping[str, str], key: str, known: tuple[str, ...]) -> tuple[str, ...]:
    names = tuple(name.lower() for name in _listed(notes, key))
    for name in names:
        if name not in known:
            raise RequestError(f"annotation {key} names {name!r}: choose from {', '.join(known)}", key)
    return names


def _weights(notes: Mapping[str, str]) -> tuple[int, int, int]:
    pairs = [part.partition("=") for part in _listed(notes, SCORING_WEIGHTS)]
    if not pairs:
        return (1, 1, 1)
    given = {key.strip(): int(value) for key, _, value in pairs if _is_small_number(value.strip())}
    if len(pairs) != 3 or given.keys() != {"slot", "core", "memory"} or not any(given.values()):
        raise RequestError(
            f"annotation {SCORING_WEIGHTS} is {notes[SCORING_WEIGHTS]!r}: "
            "give three whole numbers, not all 0, as in slot=1,core=1,memory=3",
            SCORING_WEIGHTS,
        )
    return given["slot"], given["core"], given["memory"]


def _is_small_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 10


def _check_mode(notes: Mapping[str, str]) -> None:
    # HAMi serves `mps` with its preloaded library too, so only a pod that insists on MIG cannot be served.
    mode = notes.get(MODE, "").strip()
    if mode and "hami-core" not in mode and "mps" not in mode:
        raise RequestError(
            f"annotation {MODE} is {mode!r}, and shares are held by the limiter: "
            "write hami-core or remove it. For MIG, ask for a resource such as nvidia.com/mig-1g.10gb",
            MODE,
        )
