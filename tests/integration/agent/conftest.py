"""The whole agent on the simulated driver, with no API server and no kubelet."""

import asyncio
import time
import uuid
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import pytest

from aliquot.agent import cache, driver, mig
from aliquot.agent import node as node_module
from aliquot.agent.dra import claims
from aliquot.agent.mps import daemon
from aliquot.agent.mps import running as running_server
from aliquot.agent.pods import read_gpu_pod
from aliquot.agent.report import NodeObject
from aliquot.agent.settings import Settings
from aliquot.host.root import Root
from aliquot.kube.manager import Manager
from aliquot.kubelet.checkpoint import Assignment
from aliquot.kubelet.dra_plugin import ClaimName
from tests.claims import allocated, claiming, result, using
from tests.pods import container, manifest
from tests.unit.api.test_config import config


class Node:
    """It stands in for the API server and the kubelet."""

    def __init__(self, simulated, monkeypatch, **settings):
        self.assignments, self.claims, self.published, self.tasks = [], {}, None, []
        monkeypatch.setattr(driver, "READ_SECONDS", 0.02)
        monkeypatch.setattr(daemon, "_LOOK_SECONDS", 0.02)
        monkeypatch.setattr(running_server, "_LOOK_SECONDS", 0.02)
        monkeypatch.setattr(mig, "SETTLE_SECONDS", 0)
        monkeypatch.setattr(claims, "PATIENCE_SECONDS", -1)
        monkeypatch.setattr(node_module, "_PREPARE_SECONDS", -1)
        monkeypatch.setattr(cache, "read_assignments", lambda _: self.assignments)
        self.agent = agent = node_module.Agent(
            Manager(self), "ns", Settings("node", Root(simulated.root), **settings)
        )
        agent.parts.dra.slices.publish = lambda _, devices: setattr(self, "published", devices)
        agent.parts.dra._plugin = SimpleNamespace(problem=None, run=asyncio.Event().wait)

    async def find(self, kind, name, namespace):
        return self.claims.get(name)

    def label(self, labels):
        self.agent.parts.cluster.nodes.items["node"] = NodeObject("uid", labels)
        self.agent.reconcile()

    def configure(self, text):
        self.agent.parts.choice.config = config(text)

    async def until(self, condition):
        end = time.monotonic() + 120
        while self.agent.reconcile() or not condition():
            assert time.monotonic() < end, (
                self.agent.plan.status.mig,
                [card.problem for card in self.agent.cards],
            )
            await asyncio.sleep(0.02)

    async def servers_run(self):
        """The agent waits for a member's MPS server only as long as the kubelet would."""
        planner = self.agent.parts.mps

        def carried_out():
            return planner._status and planner._status.serial == planner._plan.serial

        await self.until(lambda: not planner._plan.servers or carried_out())

    async def offers_all(self):
        await self.until(lambda: self.agent.cards and all(card.offered for card in self.agent.cards))

    def add_pod(self, obj):
        obj["metadata"]["uid"] = uid = str(uuid.uuid4())
        self.agent.parts.cluster.pods.items[uid] = read_gpu_pod(obj)
        return uid

    def assign(self, name, resource, device, names=(), uid=None):
        uid = uid or self.add_pod(manifest(container(gpu=1), name=name))
        self.assignments.append(Assignment(uid, "main", resource, frozenset([device]), tuple(names)))

    async def admit(self, name, resource):
        """Returns what starts its container."""
        device = next(each.id for each in self.agent.resources.devices[resource] if each.healthy)
        self.assign(name, resource, device, await self.agent.resources.allocate(resource, [device]))
        return lambda: self.agent.resources.prepare(resource, [device])

    async def prepare_claim(self, name):
        """The scheduler gave it the first card, which need not be in the slice any more."""
        self.claims[name] = allocated(name, result())
        spec = claiming(using(container(), name))
        self.add_pod(manifest(*spec["containers"], name=name, resourceClaims=spec["resourceClaims"]))
        await self.until(lambda: any(allocation.claimed for allocation in self.agent.parts.allocations.items))
        await self.until(lambda: self.agent.parts.driver.problem is None and not self.agent.cards[0].problem)
        return await self.agent.parts.dra.claims.prepare(ClaimName("team", name, f"uid-{name}"))


@pytest.fixture
def running(monkeypatch):
    @asynccontextmanager
    async def run(simulated, labels, **settings):
        node = Node(simulated, monkeypatch, **settings)
        agent = node.agent
        node.label(labels)
        works = (agent.parts.driver.run, agent.parts.mig.reconciler.run, agent.parts.dra.claims.fetcher.run)
        node.tasks += [asyncio.create_task(work()) for work in works]
        try:
            yield node
        finally:
            for task in filter(
                None, [*node.tasks, agent.parts.dra._serving, *agent.parts.health._probing.values()]
            ):
                # Python 3.11's `wait_for` can swallow a cancellation.
                while task.cancel():
                    await asyncio.wait([task], timeout=2)
                with suppress(asyncio.CancelledError):
                    await task
            await agent.resources.close()
            await agent.parts.vms.plugins.close()

    return run
