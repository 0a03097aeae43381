"""Every node as a row of arrays, so that one request is weighed against thousands of nodes at once."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from aliquot.core.requests import ContainerRequest, PodRequest
from aliquot.placement.nodes import Node

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Indexes = NDArray[np.intp]

_COLUMNS = 8


@dataclass(slots=True)
class Rows:
    """Some nodes. Card arrays are [node, card], where a closed or absent card has nothing free."""

    kind: Indexes
    """Into `Fleet.kinds`."""
    total: Floats
    free: Floats
    """MiB."""
    has_all_memory: Flags
    cores: Floats
    """Free."""
    tenants: Floats
    slots: Floats
    numa: Floats
    cpu: Floats
    """Per node, as is `host_memory`."""
    host_memory: Floats

    def memory_for(self, asked: ContainerRequest) -> Floats | int:
        return asked.memory_mib or self.total * asked.memory_percent // 100

    def fitting(self, asked: ContainerRequest) -> Flags:
        """The rules of `fit.obstacle` that concern room."""
        memory = self.memory_for(asked)
        return (
            ((memory <= self.free) | (self.has_all_memory & (memory == self.total)))
            & (self.cores >= max(asked.cores, 1))
            & (self.tenants < (np.minimum(self.slots, 1) if asked.cores == 100 else self.slots))
        )

    def holding(self, memory: Floats, cores: Floats, tenants: Floats, pod: PodRequest) -> "Rows":
        return replace(
            self,
            free=np.maximum(self.free - memory, 0),
            cores=self.cores - cores,
            tenants=self.tenants + tenants,
            cpu=self.cpu - pod.cpu_milli,
            host_memory=self.host_memory - pod.host_memory_mib,
        )


class Fleet:
    """A node keeps its row for as long as it exists, and the order of rows settles ties."""

    def __init__(self) -> None:
        self.nodes: list[Node | None] = []
        self.row_of: dict[str, int] = {}
        self.kinds: dict[tuple[str, int], int] = {("", 1): 0}
        """Model and memory. The first stands for no card."""
        self.clock = 0
        self.changed_at: Indexes = np.zeros(0, np.intp)
        self._vacant: list[int] = []
        self._cards = np.zeros((_COLUMNS, 0, 1))
        self._hosts = np.zeros((2, 0))

    def __iter__(self) -> Iterator[Node]:
        return (node for node in self.nodes if node)

    def get(self, name: str) -> Node | None:
        row = self.row_of.get(name)
        return None if row is None else self.nodes[row]

    def put(self, node: Node) -> None:
        row = self.row_of.get(node.name)
        if row is None:
            if not self._vacant:
                self._grow(max(2 * len(self.nodes), 16), self._cards.shape[2])
            row = self.row_of[node.name] = self._vacant.pop()
        if len(node.cards) > self._cards.shape[2]:
            self._grow(len(self.nodes), len(node.cards))
        if node != self.nodes[row]:
            self.nodes[row] = node
            self._write(row, node)

    def remove(self, name: str) -> None:
        row = self.row_of.pop(name, None)
        if row is not None:
            self.nodes[row] = None
            self._write(row, Node(name, ()))
            self._vacant.append(row)

    def rows(self, indexes: Indexes) -> Rows:
        kind, total, free, has_all_memory, cores, tenants, slots, numa = self._cards.take(indexes, axis=1)
        cpu, host_memory = self._hosts.take(indexes, axis=1)
        return Rows(
            kind.astype(np.intp),
            total,
            free,
            has_all_memory > 0,
            cores,
            tenants,
            slots,
            numa,
            cpu,
            host_memory,
        )

    def state_of(self, name: str) -> bytes:
        """Equal for nodes whose open cards are in the same state."""
        return self._cards[:, self.row_of[name]].tobytes()

    def has_host_room(self, pod: PodRequest) -> Flags:
        room: Flags = (self._hosts[0] >= pod.cpu_milli) & (self._hosts[1] >= pod.host_memory_mib)
        return room

    def free_gpus_by_kind(self) -> Floats:
        kind, total, free = self._cards[:3]
        return np.bincount(kind.astype(np.intp).ravel(), (free / total).ravel(), len(self.kinds)).astype(
            float
        )

    def _write(self, row: int, node: Node) -> None:
        columns = [(0, 1, 0, False, 0, 0, 0, 0)] * self._cards.shape[2]
        for index, card in enumerate(node.cards):
            if not card.closed and card.memory_mib:
                columns[index] = (
                    self.kinds.setdefault((card.model, card.memory_mib), len(self.kinds)),
                    card.memory_mib,
                    card.free_mib,
                    card.has_all_memory,
                    max(100 - card.booked.cores, 0),
                    card.booked.tenants,
                    card.slots,
                    card.numa,
                )
        self._cards[:, row] = np.array(columns).T
        self._hosts[:, row] = node.cpu_milli, node.host_memory_mib
        self.clock += 1
        self.changed_at[row] = self.clock

    def _grow(self, rows: int, width: int) -> None:
        added = rows - len(self.nodes)
        self._vacant += reversed(range(len(self.nodes), rows))
        self.nodes += [None] * added
        self._cards = np.pad(self._cards, ((0, 0), (0, added), (0, width - self._cards.shape[2])))
        np.maximum(self._cards[1], 1, out=self._cards[1])  # `total` is a divisor
        self._hosts = np.pad(self._hosts, ((0, 0), (0, added)))
        self.changed_at = np.pad(self.changed_at, (0, added))
