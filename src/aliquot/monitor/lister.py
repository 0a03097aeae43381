"""Taking the listing of one machine."""

import time
from collections.abc import Mapping
from contextlib import suppress

from aliquot.core.errors import AliquotError
from aliquot.core.gpus import GPU
from aliquot.gpu.nvml import NVML, NVMLError
from aliquot.limiter import absences, admission, named_shares, rules, survey
from aliquot.limiter.details import as_text, read_details
from aliquot.limiter.line import Line, Waiter
from aliquot.limiter.members import Census, command_of
from aliquot.limiter.people import name_of
from aliquot.limiter.state import StateDirectory, Tenant
from aliquot.monitor.listing import HeldShare, ListedTenant, ListedWaiter, Listing, RoomLeft


def describe_tenant(
    tenant: Tenant, state: StateDirectory, gpus: Mapping[str, GPU], census: Census
) -> ListedTenant:
    held, details = tenant.allocation, read_details(state, tenant.allocation.tenant)
    pids = sorted(census.members_of(tenant, container=details.container).all)
    age = None if tenant.started is None else max(time.time() - tenant.started, 0)
    quiet = [usage.seconds_idle for usage in tenant.usage.values() if usage.seconds_idle is not None]
    is_known = details.command and not details.without_arguments
    running = () if is_known or not pids else command_of(pids[0])
    named = named_shares.is_named_share(held.tenant)
    return ListedTenant(
        id=held.tenant,
        name=held.name,
        owner=None if tenant.owner is None else name_of(tenant.owner),
        uid=tenant.owner,
        command=list(running or details.command),
        device=named_shares.device_name(held.name) if named else None,
        pids=pids,
        shares=[
            HeldShare(
                gpu=gpus[uuid].index,
                uuid=uuid,
                memory=share.memory_request,
                compute=share.compute,
                burst=share.burst,
                priority=share.priority,
                mps=held.mps,
                used_memory=tenant.held_on(uuid),
                memory_limit=share.memory_limit,
                swapped_memory=tenant.usage[uuid].swapping.on_host if uuid in tenant.usage else 0,
            )
            for uuid, share in held.shares.items()
            if uuid in gpus
        ],
        age_seconds=age,
        # The limiter of an earlier release, whose tenants have no details, may work without a trace.
        idle_seconds=min(quiet, default=age if details.command or named else None),
        gpu_seconds=sum(usage.gpu_seconds + usage.sampled_seconds for usage in tenant.usage.values()),
        time_limit_seconds=details.time_limit,
        idle_timeout_seconds=details.idle_timeout,
    )


def _waiting(waiter: Waiter) -> ListedWaiter:
    share = max(waiter.wish.shares.values(), key=lambda share: share.memory_request)
    program, command = [as_text(waiter.program)], list(command_of(waiter.pid)[-1 - waiter.arguments :])
    return ListedWaiter(
        id=waiter.id,
        name=as_text(waiter.name),
        owner=name_of(waiter.owner),
        uid=waiter.owner,
        command=command if command[:1] == program else program,
        pid=waiter.pid,
        gpus=waiter.wish.count,
        memory=share.memory_request,
        compute=share.compute,
        waited_seconds=max(time.time() - waiter.since, 0),
        memory_limit=share.memory_limit,
    )


def take_listing(nvml: NVML, state: StateDirectory) -> Listing:
    gpus, census = {gpu.uuid: gpu for gpu in nvml.gpus()}, Census()
    found = state.tenants_on(gpus)
    for uuid in gpus:
        with suppress(NVMLError):
            listed = nvml.processes(uuid)
            found = [absences.tenant_on_card(tenant, uuid, listed) for tenant in found]
    tenants = [describe_tenant(tenant, state, gpus, census) for tenant in found]
    try:
        in_force = rules.load()
        pool, waiters = in_force.pool(list(gpus.values())), admission.waiting(nvml, state)
    except AliquotError:  # With broken rules nothing can be booked, but tenants must still be found.
        in_force, pool, waiters = rules.Rules(), [], Line(state).waiters
    started = {tenant.id for tenant in tenants}
    return Listing(
        tenants=sorted(tenants, key=lambda tenant: -(tenant.age_seconds or 0)),
        waiters=[_waiting(waiter) for waiter in waiters if waiter.id not in started],
        gpus=[
            RoomLeft(
                gpu=room.gpu.index,
                uuid=room.gpu.uuid,
                name=room.gpu.name,
                free_memory=room.device.free_memory,
                free_compute=room.device.free_compute,
            )
            for room in survey.rooms(nvml, pool, state, in_force)
        ],
    )
