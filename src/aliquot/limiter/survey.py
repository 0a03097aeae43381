"""Looking at the GPUs of one machine: which a job may use, and what is on them."""

import os
from collections.abc import Sequence
from dataclasses import replace

from aliquot.core import mps
from aliquot.core.errors import AliquotError, InputError
from aliquot.core.gpus import GPU
from aliquot.core.quantities import MIB
from aliquot.gpu.mps import is_server
from aliquot.gpu.nvml import NVML, NoDriverError
from aliquot.limiter import absences, room
from aliquot.limiter.records import read_usage
from aliquot.limiter.rules import Rules
from aliquot.limiter.state import StateDirectory, Tenant

_TRY_SIMULATED = "To try Aliquot without one: aliquot sim --gpus 1xT4 -- aliquot run ..."


def open_driver() -> NVML:
    try:
        return NVML()
    except NoDriverError as error:
        raise NoDriverError(f"found no NVIDIA GPU ({error}). {_TRY_SIMULATED}") from error


def candidates(gpus: list[GPU], named: Sequence[str]) -> list[GPU]:
    """The GPUs that are named, or else those that are visible."""
    if not gpus:
        raise NoDriverError(f"found no NVIDIA GPU. {_TRY_SIMULATED}")
    if named:
        gpus = [room.find_gpu(gpus, name) for name in named]
        if twice := [gpu for gpu in gpus if gpus.count(gpu) > 1]:
            raise InputError(f"--gpu names GPU {twice[0].index} twice: name each GPU once")
    elif (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        try:
            gpus = list(dict.fromkeys(room.find_gpu(gpus, entry) for entry in visible.split(",")))
        except InputError as error:
            cause, *listing = error.lines
            raise InputError(
                f"CUDA_VISIBLE_DEVICES must be unset or name GPUs, but {cause}", *listing
            ) from error
    if not (whole := [gpu for gpu in gpus if not gpu.mig_enabled]):
        raise AliquotError(
            "the GPU is in MIG mode, and only whole GPUs can be shared: choose another with --gpu"
        )
    return whole


def served_by_mps(gpus: list[GPU]) -> list[GPU]:
    if not (served := [gpu for gpu in gpus if not mps.obstacle(gpu)]):
        raise AliquotError(f"{mps.obstacle(gpus[0])}: drop --mps")
    return served


def _room_on(nvml: NVML, gpu: GPU, state: StateDirectory, tenants: list[Tenant]) -> room.Room:
    # The driver's own few MiB belong to no process, and would keep four quarters from fitting.
    processes = nvml.processes(gpu.uuid)
    used = sum(process.memory or 0 for process in processes)
    if (card := nvml.memory(gpu.uuid)) and card.used > used + 64 * MIB:
        used = card.used
    in_servers = sum(process.memory or 0 for process in processes if is_server(process))
    # What tenants have taken or swapped in since their records were read must not pass for an outsider's.
    gained = sum(_gained(state, tenant, gpu.uuid) for tenant in tenants if gpu.uuid in tenant.usage)
    on_card = (absences.tenant_on_card(tenant, gpu.uuid, processes) for tenant in tenants)
    return room.room_on(gpu, used - gained, on_card, in_servers)


def _gained(state: StateDirectory, tenant: Tenant, uuid: str) -> int:
    now = read_usage(state.record_path(tenant.allocation.tenant, uuid))
    return max(now.memory - tenant.held_on(uuid), 0) if now else 0


def rooms(
    nvml: NVML, gpus: Sequence[GPU], state: StateDirectory, rules: Rules, without: str = ""
) -> list[room.Room]:
    """What is on each of these GPUs now, apart from the tenant that `without` names."""
    tenants = state.tenants_on(gpu.uuid for gpu in gpus)
    found = (_room_on(nvml, gpu, state, tenants) for gpu in gpus if not gpu.mig_enabled)
    others = [tenant for tenant in tenants if tenant.allocation.tenant != without]
    on_host = sum(share.swappable for tenant in others for share in tenant.allocation.shares.values())
    left = rules.swap_space - on_host
    theirs = (each.with_tenants(t for t in each.tenants if t.allocation.tenant != without) for each in found)
    return [replace(each, swap_space=left + each.device.booked.host_memory) for each in theirs]
