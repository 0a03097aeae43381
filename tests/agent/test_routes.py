"""The whole agent on the simulated driver, where one way of giving out a card meets another."""

import asyncio
import uuid
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import pytest

from aliquot.agent import driver, mig
from aliquot.agent import node as node_module
from aliquot.agent.dra import claims
from aliquot.agent.mps.daemon import run_daemon
from aliquot.agent.report import NodeObject
from aliquot.agent.settings import Settings
from aliquot.core.claims import ROUTE_LABEL
from aliquot.core.errors import AliquotError
from aliquot.core.mig.goals import CONFIG_LABEL
from aliquot.core.vms.workloads import WORKLOAD_LABEL
from aliquot.host.root import Root
from aliquot.kubelet.checkpoint import Assignment
from aliquot.kubelet.dra_plugin import ClaimName
from tests.claims import allocated, claiming, result, using
from tests.core.test_config import config
from tests.core.test_mps import mps, sized
from tests.pods import container, manifest

DRA = {ROUTE_LABEL: "true"}
MIG = {CONFIG_LABEL: "all-7g.40gb"}


class Node:
    """It stands in for the API server and the kubelet."""

    def __init__(self, simulated, monkeypatch, **settings):
        self.assignments, self.claims, self.published, self.tasks = [], {}, None, []
        monkeypatch.setattr(driver, "READ_SECONDS", 0.02)
        monkeypatch.setattr(mig, "SETTLE_SECONDS", 0)
        monkeypatch.setattr(claims, "PATIENCE_SECONDS", -1)
        monkeypatch.setattr(node_module, "_PREPARE_SECONDS", -1)
        monkeypatch.setattr(node_module, "read_assignments", lambda _: self.assignments)
        self.agent = agent = node_module.Agent(self, "ns", Settings("node", Root(simulated.root), **settings))
        agent.dra.slices.publish = lambda _, devices: setattr(self, "published", devices)
        agent.dra._plugin = SimpleNamespace(problem=None, run=asyncio.Event().wait)

    async def find(self, kind, name, namespace):
        return self.claims.get(name)

    def label(self, labels):
        self.agent.reporter.nodes.items["node"] = NodeObject("uid", labels)
        self.agent._pass()

    def configure(self, text):
        self.agent.choice.config = config(text)

    async def until(self, condition):
        async with asyncio.timeout(120):
            while self.agent._pass() or not condition():
                await asyncio.sleep(0.01)

    async def offers_all(self):
        await self.until(lambda: self.agent.cards and all(card.offered for card in self.agent.cards))

    def add_pod(self, obj):
        obj["metadata"]["uid"] = uid = str(uuid.uuid4())
        self.agent.pods.items[uid] = node_module.read_gpu_pod(obj)
        return uid

    def assign(self, name, resource, device, names=()):
        uid = self.add_pod(manifest(container(gpu=1), name=name))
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
        await self.until(lambda: any(holder.claim for holder in self.agent.holders))
        await self.until(lambda: self.agent.driver.problem is None and not self.agent.cards[0].problem)
        return await self.agent.dra.claims.prepare(ClaimName("team", name, f"uid-{name}"))


@pytest.fixture
def running(monkeypatch):
    @asynccontextmanager
    async def run(simulated, labels, **settings):
        node = Node(simulated, monkeypatch, **settings)
        agent = node.agent
        node.label(labels)
        works = (agent.driver.run, agent.mig.reconciler.run, agent.dra.claims.fetcher.run)
        node.tasks += [asyncio.create_task(work()) for work in works]
        try:
            yield node
        finally:
            for task in filter(None, [*node.tasks, agent.dra._serving, *agent.health._probing.values()]):
                task.cancel()
                with suppress(asyncio.CancelledError):
                    await task
            await agent.resources.close()
            await agent.vms.plugins.close()

    return run


async def test_a_new_claim_has_the_scheduler_prompted_once(simulated_node, running):
    async with running(simulated_node("T4"), DRA) as node:
        await node.offers_all()
        prompts = []
        node.agent.dra.slices.prompt_retries = lambda: prompts.append(True)
        await node.prepare_claim("new")
        node.agent._pass()
        assert prompts == [True]


async def test_a_card_that_goes_to_virtual_machines_leaves_the_slice(simulated_node, running):
    simulated = simulated_node("T4")
    simulated.add_vgpu(0, "GRID T4-8Q")
    async with running(simulated, DRA) as node:
        await node.offers_all()
        assert [device["name"] for device in node.published] == ["gpu-0"]
        node.label(DRA | {WORKLOAD_LABEL: "vm-vgpu"})
        ((resource, (vgpu,)),) = node.agent.vms.plugins.devices.items()
        assert vgpu.healthy and node.published == []

        node.assign("machine", resource, vgpu.id)
        with pytest.raises(AliquotError, match="team/machine"):
            await node.prepare_claim("late")


async def test_a_layout_waits_for_the_machines_on_its_card(simulated_node, running):
    simulated = simulated_node("A100")
    simulated.add_vgpu(0, "GRID A100-4C")
    async with running(simulated, MIG | {WORKLOAD_LABEL: "vm-vgpu"}) as node:
        ((resource, (vgpu,)),) = node.agent.vms.plugins.devices.items()
        node.assign("machine", resource, vgpu.id)
        node.label(MIG)
        await node.until(lambda: node.agent.mig.status.state != "pending")
        assert "in use by team/machine" in node.agent.mig.status.message


async def test_nothing_starts_on_a_card_that_a_layout_takes_away(simulated_node, running):
    async with running(simulated_node("A100"), DRA) as node:
        await node.offers_all()
        agent, begun, go_on = node.agent, asyncio.Event(), asyncio.Event()
        reconfigure = agent.driver.reconfigure

        async def slowly(change):
            begun.set()
            await go_on.wait()
            agent.driver.reconfigure = reconfigure
            return await reconfigure(change)

        agent.driver.reconfigure = slowly
        node.label(DRA | MIG)
        await begun.wait()
        with pytest.raises(AliquotError, match="layout is being changed"):
            await node.prepare_claim("late")
        go_on.set()
        await node.until(lambda: agent.mig.status.state == "success")
        with pytest.raises(AliquotError, match="in MIG mode now"):
            await agent.dra.claims.prepare(ClaimName("team", "late", "uid-late"))
        card = agent.cards[0].gpu.uuid
        node.assign("classic", "nvidia.com/gpu", card)
        with pytest.raises(AliquotError, match="in MIG mode now"):
            await agent.resources.prepare("nvidia.com/gpu", [card])


async def test_containers_restart_while_mps_waits_for_them_to_end(simulated_node, running, tmp_path_factory):
    simulated = simulated_node("2xRTX3060")
    async with running(simulated, {}, mps_exclusive=True) as node:
        agent = node.agent
        daemon = run_daemon(agent.settings.host, tmp_path_factory.mktemp("pipes"), "")
        node.tasks.append(asyncio.create_task(daemon))
        node.configure(mps(sized(4, 2, "['1']")))
        await node.offers_all()
        start_whole = await node.admit("whole", "nvidia.com/gpu")
        start_slice = await node.admit("slice", "nvidia.com/gpu-4gb")
        await start_slice()

        node.configure(mps(sized(4, 2, "all")))
        await start_whole()
        node.label(DRA)
        await start_slice()
        assert node.published == []

        # The daemon has yet to hear that it may put the compute mode back.
        agent.pods.items.clear()
        agent._pass()
        assert [device["name"] for device in node.published] == ["gpu-0"]
        await node.offers_all()
