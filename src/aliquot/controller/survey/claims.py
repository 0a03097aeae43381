"""The cluster's ResourceClaims, as `status` and `why` need them. Placing them is the scheduler's job."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from aliquot.core.claims import GPU_CLASS, MIG_CLASS, ROUTE_LABEL, claim_uses, read_capacity, read_claim
from aliquot.core.gpunode import Offer, OfferedGPU
from aliquot.core.pod_grants import Holding
from aliquot.kube.kinds import Object, key_of
from aliquot.placement.nodes import Card


class Allocation(NamedTuple):
    claim: str
    pods: tuple[str, ...]
    memory_mib: int
    cores: int


class Request(NamedTuple):
    claim: str
    mig: bool
    count_of_gpus: int
    memory_mib: int | None
    """None takes all of it."""
    cores: int
    selective: bool

    def describe(self) -> str:
        unchecked = ", with selectors that only the scheduler checks" if self.selective else ""
        if self.mig:
            return f"Claim {self.claim} asks for {self.count_of_gpus} MIG device(s){unchecked}."
        memory = "all of the memory" if self.memory_mib is None else f"{self.memory_mib} MiB"
        cores = f" and {self.cores} cores" if self.cores else ""
        return f"Claim {self.claim} asks for {memory}{cores} on {self.count_of_gpus} GPU(s){unchecked}."


class ClusterClaims:
    def __init__(self) -> None:
        self._claims: dict[str, Object] = {}
        self._on_device: dict[tuple[str, str], list[tuple[str, int | None, int | None]]] = defaultdict(list)
        self._of_pod: dict[str, list[str]] = {}

    def add(self, obj: Object) -> None:
        self._claims[key := key_of(obj)] = obj
        for device in read_claim(obj).devices:
            if not device.admin:
                self._on_device[device.pool, device.name].append((key, device.memory_mib, device.cores))

    def add_pod(self, manifest: Object) -> None:
        if uses := claim_uses(manifest):
            namespace = manifest["metadata"]["namespace"]
            self._of_pod[key_of(manifest)] = sorted({f"{namespace}/{use.claim}" for use in uses})

    def allocations(self, node: str, gpu: OfferedGPU) -> Iterator[Allocation]:
        for key, memory, cores in self._on_device.get((node, gpu.device), ()):
            users = self._claims[key]["status"].get("reservedFor") or ()
            whole = (memory, cores) == (None, None) or (memory == gpu.memory_mib and not cores)
            amounts = (gpu.memory_mib or 0, 100) if whole else (memory or 0, cores or 0)
            yield Allocation(key, tuple(sorted(user["name"] for user in users)), *amounts)

    def card(self, node: str, gpu: OfferedGPU) -> Card:
        """For what is left of it."""
        held = list(self.allocations(node, gpu))
        booked = Holding(sum(each.memory_mib for each in held), sum(each.cores for each in held), len(held))
        closed = "" if gpu.healthy and gpu.offer is Offer.DRA else "unhealthy"
        return Card(
            gpu.uuid, gpu.model, gpu.memory_mib or 0, slots=len(held) + 1, closed=closed, booked=booked
        )

    def requests(self, pod: str) -> list[Request]:
        """Those that name one of our two classes, and offer no alternatives."""
        found = []
        for key in self._of_pod.get(pod, ()):
            for request in self._claims.get(key, {}).get("spec", {}).get("devices", {}).get("requests") or ():
                exactly = request.get("exactly") or {}
                if (kind := exactly.get("deviceClassName")) in (GPU_CLASS, MIG_CLASS):
                    memory, cores = read_capacity((exactly.get("capacity") or {}).get("requests") or {})
                    count, selective = exactly.get("count", 1), bool(exactly.get("selectors"))
                    found.append(Request(key, kind == MIG_CLASS, count, memory, cores or 0, selective))
        return found

    def missing(self, pod: str) -> list[str]:
        return [key for key in self._of_pod.get(pod, ()) if key not in self._claims]

    def obstacles(self, pod: str, node: str, gpus: Sequence[OfferedGPU]) -> Iterator[str]:
        """Each request is checked alone, and its selectors are left to the scheduler."""
        for request in self.requests(pod):
            name = request.claim.partition("/")[2]
            if devices := read_claim(self._claims[request.claim]).devices:
                if devices[0].pool != node:
                    yield f"claim {name} is already allocated on {devices[0].pool}"
                continue
            listed = [gpu for gpu in gpus if gpu.device and gpu.uuid.startswith("MIG-") == request.mig]
            fitting = sum(_times_it_fits(request, self.card(node, gpu)) for gpu in listed)
            if not any(gpu.device for gpu in gpus):
                yield f"the node offers nothing to claims: it lacks the label {ROUTE_LABEL}=true"
            elif fitting < request.count_of_gpus:
                part = f"only {fitting} of the {request.count_of_gpus} devices of " if fitting else ""
                yield f"the node has {'' if fitting else 'no '}room for {part}claim {name}"


def _times_it_fits(request: Request, card: Card) -> int:
    """The scheduler may put several of a request's shares on one card."""
    if card.closed or card.booked.cores + request.cores > 100:
        return 0
    if request.memory_mib is None or request.mig:
        return not card.booked.tenants and (request.memory_mib or 0) <= card.memory_mib
    by_memory = card.free_mib // max(request.memory_mib, 1)
    return min(by_memory, (100 - card.booked.cores) // request.cores) if request.cores else by_memory
