"""Dividing a GPU's use among its tenants, from the driver's samples and the tenants' records.

The limiter times a tenant's work whenever it is capped or has a neighbour, and that figure is used as it
is. What the card did beyond that goes to those whom nothing timed, in the proportions that NVML gives.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from aliquot.core.allocations import Allocation
from aliquot.core.gpus import GPU, GPUProcess
from aliquot.core.samples import Sample
from aliquot.core.shares import Share
from aliquot.limiter.absences import usage_on_card
from aliquot.limiter.records import Swapping, Usage
from aliquot.monitor.overlap import mark_gainers
from aliquot.monitor.snapshot import Container, GPUUse, Limits, Stranger, SwapUse, TenantUse
from aliquot.monitor.totals import Reading, Totals

_NOISE = 0.05
"""How far the card's busy time may differ from the sum of the limiter's figures when nobody else works."""


@dataclass(frozen=True)
class Tenancy:
    """One tenant on one GPU, with all that is known of it there."""

    allocation: Allocation
    uuid: str
    usage: Usage | None
    pids: frozenset[int]
    """Its processes, as NVML numbers them."""
    container: Container | None = None
    possible_pids: frozenset[int] = frozenset()
    """The processes of which it cannot be told whether they are its own."""
    owner: str | None = None

    @property
    def key(self) -> str:
        return f"{self.uuid}/{self.allocation.tenant}"

    @property
    def share(self) -> Share:
        return self.allocation.shares[self.uuid]


@dataclass(frozen=True)
class _Party:
    timed: float
    weight: float
    capped: bool = False
    present: bool = True
    """Whether it has a process on the GPU."""


def _divide(busy: float | None, parties: Sequence[_Party], weighed: bool) -> list[float | None]:
    """Each party's part of the time, or None where nothing tells."""
    rest = 1 if busy is None else max(busy - sum(party.timed for party in parties), 0)
    if busy is None or not weighed or not any(party.weight for party in parties):
        return [
            party.timed if party.timed or party.capped or not party.present or rest < _NOISE else None
            for party in parties
        ]
    active = [party for party in parties if party.weight and not party.capped]
    # A lone tenant may have been timed for only the start of the interval, while it had a neighbour.
    takers = [party for party in active if not party.timed or len(active) == 1]
    per_weight = rest / sum(party.weight for party in takers) if takers else 0
    return [party.timed + per_weight * party.weight * (party in takers) for party in parties]


def _credit_mps_clients(parts: list[float | None], clients: Sequence[int], servers: Sequence[int]) -> None:
    """NVML books their work to the server. The limiter times all but a lone client."""
    served = [parts[place] for place in servers]
    if len(clients) == 1:
        own = parts[clients[0]]
        parts[clients[0]] = None if own is None or None in served else own + sum(each or 0 for each in served)
    elif not any(parts[place] for place in clients) and any(each != 0 for each in served):
        # Clients of an earlier release are never timed.
        for place in clients:
            parts[place] = None


def _on_card(tenancy: Tenancy, sample: Sample) -> Tenancy:
    """Without the memory of its checkpointed processes."""
    if not (tenancy.usage and sample.memory) or len(tenancy.usage.processes) <= len(tenancy.pids):
        return tenancy
    return replace(tenancy, usage=usage_on_card(tenancy.usage, sample.processes))


def _memory_of(tenancy: Tenancy, processes: Iterable[GPUProcess]) -> int:
    """A tenant writes its own record, so the driver's figure wins where that is higher."""
    measured = sum(process.memory or 0 for process in processes)
    if tenancy.usage is None:
        return measured
    return max(tenancy.usage.memory, measured + sum(each.managed_memory for each in tenancy.usage.processes))


class Attribution:
    """Turns samples into each tenant's use. Rates cover the time since the round before."""

    def __init__(self, totals: Totals) -> None:
        self._totals = totals
        self._taken_at: float | None = None
        self._timed: dict[str, float] = {}

    def next_round(
        self,
        now: float,
        gpus: Iterable[GPU],
        samples: Mapping[str, Sample],
        tenancies: Mapping[str, Sequence[Tenancy]],
        name_of: Callable[[int], str | None],
    ) -> list[GPUUse]:
        """`name_of` names a process, or gives None for one that is not to be shown."""
        seconds = None if self._taken_at is None else now - self._taken_at
        uses = [
            self._use_of(gpu, samples.get(gpu.uuid, Sample()), tenancies.get(gpu.uuid, ()), seconds, name_of)
            for gpu in gpus
        ]
        self._count(now, seconds, uses, tenancies)
        self._taken_at = now
        self._timed = {
            each.key: each.usage.gpu_seconds for here in tenancies.values() for each in here if each.usage
        }
        return uses

    def _count(
        self,
        now: float,
        seconds: float | None,
        uses: Sequence[GPUUse],
        tenancies: Mapping[str, Sequence[Tenancy]],
    ) -> None:
        readings, counted = {}, {}
        for use in uses:
            for tenancy, tenant in zip(tenancies.get(use.gpu.uuid, ()), use.tenants, strict=True):
                if tenancy.allocation.group or not tenancy.allocation.mps:
                    untimed = max((tenant.busy or 0) - self._timed_part(tenancy, seconds), 0)
                    timed = tenancy.usage.gpu_seconds if tenancy.usage else None
                    readings[tenancy.key] = Reading(timed, untimed if seconds else None, bool(tenant.pids))
                    counted[tenancy.key] = tenant
                    if tenancy.usage and tenancy.usage.sampled_seconds:
                        tenant.gpu_seconds = tenancy.usage.gpu_seconds + tenancy.usage.sampled_seconds
        for key, total in self._totals.add(now, seconds or 0, readings).items():
            # A tenant's watcher has seen it from its start, but may have been ended.
            counted[key].gpu_seconds = max(total, counted[key].gpu_seconds or 0)

    def _use_of(
        self,
        gpu: GPU,
        sample: Sample,
        tenancies: Sequence[Tenancy],
        seconds: float | None,
        name_of: Callable[[int], str | None],
    ) -> GPUUse:
        def weight(processes: Iterable[GPUProcess]) -> float:
            return sum(1 if sample.activity is None else sample.activity.get(one.pid, 0) for one in processes)

        owned = [
            [process for process in sample.processes if process.pid in tenancy.pids] for tenancy in tenancies
        ]
        known = {pid for tenancy in tenancies for pid in tenancy.pids}
        servers = sample.mps_servers if any(tenancy.allocation.mps for tenancy in tenancies) else frozenset()
        others = [
            (process, None if process.pid in servers else name_of(process.pid))
            for process in sample.processes
            if process.pid not in known
        ]
        parties = [
            _Party(
                self._timed_part(tenancy, seconds),
                weight(processes),
                _is_capped(tenancy),
                bool(processes),
            )
            for tenancy, processes in zip(tenancies, owned, strict=True)
        ]
        parties += [_Party(0, weight([process])) for process, _ in others]
        weighed = sample.activity is not None or sum(bool(party.weight) for party in parties) < 2
        unknown: list[float | None] = [None] * len(parties)
        parts = _divide(sample.busy, parties, weighed) if seconds else unknown
        clients = [
            place for place, tenancy in enumerate(tenancies) if tenancy.allocation.mps and owned[place]
        ]
        serving = [
            len(tenancies) + place for place, (process, _) in enumerate(others) if process.pid in servers
        ]
        _credit_mps_clients(parts, clients, serving)
        for place, tenancy in enumerate(tenancies):
            may_have_worked = weight(each for each in sample.processes if each.pid in tenancy.possible_pids)
            if may_have_worked and sample.busy != 0 and not (parties[place].timed or parties[place].capped):
                parts[place] = None
        unsure = {pid for tenancy in tenancies for pid in tenancy.possible_pids}

        use = GPUUse(
            gpu=gpu, problem=sample.problem, memory=sample.memory, busy=sample.busy, sensors=sample.sensors
        )
        use.tenants = list(map(_tenant_use, (_on_card(each, sample) for each in tenancies), owned, parts))
        mark_gainers(use, [each.usage for each in tenancies])
        use.strangers = [
            Stranger(pid=process.pid, name=name, memory=process.memory, owner_unknown=True)
            if process.pid in unsure
            else Stranger(pid=process.pid, name=name, memory=process.memory, busy=part)
            for (process, name), part in zip(others, parts[len(tenancies) :], strict=True)
            if name is not None
        ]
        return use

    def _timed_part(self, tenancy: Tenancy, seconds: float | None) -> float:
        if tenancy.usage is None or not seconds:
            return 0
        spent = tenancy.usage.gpu_seconds - self._timed.get(tenancy.key, 0)
        return min(max(spent / seconds, 0), 1)


def _is_capped(tenancy: Tenancy) -> bool:
    """Whether the tenant has a cap, in which case the limiter times all of its work."""
    share = tenancy.usage.share if tenancy.usage and tenancy.usage.processes else Share()
    return share.compute not in (0, 100) and not share.burst


def _swap_use(tenancy: Tenancy) -> SwapUse | None:
    if not tenancy.share.swappable:
        return None
    moved = tenancy.usage.swapping if tenancy.usage else Swapping()
    return SwapUse(
        tenancy.share.memory_request,
        moved.on_host,
        moved.seconds_waited,
        moved.swaps,
        moved.waiting,
        moved.stuck,
    )


def _tenant_use(tenancy: Tenancy, processes: Sequence[GPUProcess], busy: float | None) -> TenantUse:
    usage = tenancy.usage
    return TenantUse(
        tenant=tenancy.allocation.tenant,
        name=tenancy.allocation.name,
        container=tenancy.container,
        owner=tenancy.owner,
        position=list(tenancy.allocation.shares).index(tenancy.uuid),
        share=Limits.of(tenancy.share, mps=tenancy.allocation.mps),
        group=tenancy.allocation.group if tenancy.allocation.mps and tenancy.allocation.group else None,
        apart=bool(usage and usage.apart),
        limited=usage is not None,
        pids=[process.pid for process in processes],
        memory=_memory_of(tenancy, processes),
        busy=busy,
        gate_seconds=usage.gate_seconds if usage else None,
        refusals=usage.refusals if usage else None,
        seconds_since_launch=usage.seconds_since_launch if usage else None,
        graph_seconds_with_doors=usage.graph_seconds_with_doors if usage else None,
        graph_seconds_without_doors=usage.graph_seconds_without_doors if usage else None,
        swap=_swap_use(tenancy),
    )
