"""Config edits and forced deletions under running pods, for every way of giving out a GPU."""

import asyncio
import shutil
import uuid
from contextlib import asynccontextmanager
from dataclasses import replace

import msgspec
import pytest

from aliquot.agent.auditor import Finding
from aliquot.agent.dra import claims
from aliquot.agent.health import Fault
from aliquot.agent.metrics import Monitor
from aliquot.agent.mps.daemon import run_daemon
from aliquot.agent.pods import read_gpu_pod
from aliquot.agent.residents import Residents
from aliquot.api.claims import ROUTE_LABEL
from aliquot.api.gpunode import Offer
from aliquot.api.mig.goals import CONFIG_LABEL
from aliquot.api.pod_grants import GRANT_ANNOTATION, GrantedGPU, PodGrant
from aliquot.api.vms.workloads import WORKLOAD_LABEL
from aliquot.core.errors import AliquotError
from aliquot.kube.manager import Manager
from aliquot.kubelet.dra_plugin import ClaimName
from tests.claims import allocated, claiming, result, using
from tests.pods import container, manifest

GPU = "nvidia.com/gpu"


def sliced(replicas, enforce=False):
    return f"sharing: {{timeSlicing: {{resources: [{{replicas: {replicas}, enforce: {enforce}}}]}}}}"


def by_mps(replicas):
    return f"sharing: {{mps: {{resources: [{{replicas: {replicas}}}]}}}}"


WAYS = {
    "whole": ("version: v1", {}),
    "plain": (sliced(2), {}),
    "enforced": (sliced(2, enforce=True), {}),
    "fractional": ("sharing: {fractional: {resources: [{replicas: 2}]}}", {}),
    "mps": (by_mps(2), {}),
    "mig": ("version: v1", {CONFIG_LABEL: "all-7g.40gb"}),
    "claims": ("version: v1", {ROUTE_LABEL: "true"}),
    "vm": ("version: v1", {WORKLOAD_LABEL: "vm-vgpu"}),
}
SHARING = ("plain", "enforced", "fractional", "mps", "claims")
"""These put two pods on a GPU."""


class Cluster:
    """Places pods by the scheduler's and the controller's rules, and admits them by the kubelet's."""

    def __init__(self, node):
        self.node, self.agent, self.starts = node, node.agent, {}

    async def choose(self, text, labels=()):
        self.node.configure(text)
        self.node.label({CONFIG_LABEL: "all-disabled", **dict(labels)})
        await self.node.until(self._has_settled)

    def _has_settled(self):
        agent = self.agent
        if agent.parts.vms.have_the_node:
            return True
        waits = any("waiting" in card.problem for card in agent.cards)
        busy = agent.parts.driver.problem or agent.parts.mig.is_changing or agent.parts.mps.problem
        return agent.cards and not (waits or busy)

    def allocation(self, uid):
        return next(each for each in self.agent.parts.allocations.items if each.pod.uid == uid)

    def card_of(self, uid):
        """The index of the physical GPU."""
        allocation, gpus = self.allocation(uid), self.agent.parts.driver.inventory.devices
        machines = self.agent.parts.vms.machines_on
        return next(
            gpu.index
            for gpu in gpus
            if gpu.uuid in allocation.shares or allocation in machines(gpu.pci_address)
        )

    def _booked(self, gpu):
        return sum(
            gpu.uuid in each.shares and not each.pod.deleted for each in self.agent.parts.allocations.items
        )

    async def place(self, name):
        """Returns the pod's UID, or None if it stays with the scheduler. A share is half a card."""
        agent, uid = self.agent, str(uuid.uuid4())
        roomy = [
            gpu
            for gpu in agent.plan.status.gpus
            if gpu.healthy and self._booked(gpu) < 2 - bool(gpu.mig_index == 0)
        ]
        if self.node.published:
            gpu = next((gpu for gpu in roomy if gpu.offer is Offer.DRA), None)
            return gpu and await self._place_claim(name, uid, gpu)
        obj = manifest(container(gpu=1), name=name, nodeName="node")
        if any(card.rule.offer is Offer.FRACTIONAL for card in agent.cards):
            if not (gpu := next((gpu for gpu in roomy if gpu.offer is Offer.FRACTIONAL), None)):
                return None
            grant = PodGrant(1, uid, "node", {"main": (GrantedGPU(gpu.uuid, gpu.memory_mib // 2),)})
            obj["metadata"]["annotations"][GRANT_ANNOTATION] = grant.encode()
        plugins = agent.parts.vms.plugins if agent.parts.vms.chosen else agent.resources
        allocator = agent.parts.vms if agent.parts.vms.chosen else agent.resources
        resource = next(iter(plugins.devices)) if agent.parts.vms.chosen else GPU
        healthy = {device.id for device in plugins.devices.get(resource, ()) if device.healthy}
        held = {each for one in self.node.assignments if one.resource == resource for each in one.device_ids}
        if len(held) >= len(healthy):
            return None
        available = sorted(healthy - held)
        ids = await allocator.prefer(resource, available, [], 1) or available[:1]
        names = await allocator.allocate(resource, ids)
        self._add(obj, uid)
        self.node.assign(name, resource, ids[0], () if agent.parts.vms.chosen else names, uid)
        self.starts[uid] = lambda: allocator.prepare(resource, ids)
        agent.reconcile()
        return uid

    async def _place_claim(self, name, uid, gpu):
        claim = f"{name}-{uid}"
        share = {"memory": f"{gpu.memory_mib // 2}Mi"} if gpu.mig_index is None else {}
        self.node.claims[claim] = allocated(claim, result(gpu.device, **share))
        spec = claiming(using(container(), claim))
        self._add(manifest(*spec["containers"], name=name, resourceClaims=spec["resourceClaims"]), uid)
        await self.node.until(lambda: any(each.pod.uid == uid for each in self.agent.parts.allocations.items))
        self.starts[uid] = lambda: self.agent.parts.dra.claims.prepare(
            ClaimName("team", claim, f"uid-{claim}")
        )
        return uid

    def _add(self, obj, uid):
        obj["metadata"]["uid"] = uid
        self.agent.parts.cluster.pods.items[uid] = read_gpu_pod(obj)

    def _process(self, uid):
        return self.agent.settings.proc / str(uuid.UUID(uid).int % 10**9)

    async def start(self, uid):
        await self.node.servers_run()
        await self.starts[uid]()
        pods = self.agent.parts.cluster.pods.items
        pods[uid] = replace(
            pods[uid], container_ids={"main": uuid.UUID(uid).hex * 2}, ran=frozenset(["main"])
        )
        self._process(uid).mkdir(parents=True, exist_ok=True)
        (self._process(uid) / "cgroup").write_text(f"0::/../kubepods-pod{uid.replace('-', '_')}.slice/x\n")
        self.agent.reconcile()

    async def fill(self):
        """Starts pods until the next one stays with the scheduler, and returns them."""
        uids = []
        while uid := await self.place(f"new-{len(self.starts)}"):
            await self.start(uid)
            uids.append(uid)
        return uids

    def delete_by_force(self, uid):
        self.agent.parts.cluster.pods.items.pop(uid, None)
        self.node.assignments = [each for each in self.node.assignments if each.pod_uid != uid]
        self.agent.reconcile()

    def end(self, *uids):
        for uid in uids:
            for use in self.allocation(uid).pod.claims:
                self.agent.parts.dra.claims.unprepare(f"uid-{use.claim}")
            shutil.rmtree(self._process(uid))
            self.delete_by_force(uid)


@pytest.fixture
def cluster(simulated_node, running, tmp_path, tmp_path_factory, monkeypatch):
    # `place` adds a pod only after the agent's choice, so waiting for it would be in vain.
    monkeypatch.setattr("aliquot.agent.resources._POD_LOOK_SECONDS", 0)

    @asynccontextmanager
    async def run(gpus="2xA100"):
        simulated = simulated_node(gpus)
        for index in range(int(gpus[0])):
            simulated.add_vgpu(index, "GRID A100-4C")
        async with running(simulated, {}, proc=tmp_path / "proc") as node:
            # Each change of layout would start a process for every device.
            node.agent.parts.driver.probe = lambda _: asyncio.sleep(0)
            daemon = run_daemon(node.agent.settings.host, tmp_path_factory.mktemp("pipes"), "")
            node.tasks.append(asyncio.create_task(daemon))
            await node.offers_all()
            yield Cluster(node)

    return run


@pytest.mark.parametrize("before", WAYS)
async def test_a_gpu_goes_to_any_other_way_only_once_empty_and_an_idle_one_at_once(cluster, before):
    async with cluster() as it:
        for after in (way for way in WAYS if way != before):
            await it.choose(*WAYS[before])
            await it.start(old := await it.place("old"))
            card, grant = it.card_of(old), it.agent.parts.tenants.state.grant_of(it.allocation(old).tenant)

            await it.choose(*WAYS[after])
            new = await it.fill()
            # A vGPU waits for all containers. A layout changes on all GPUs at once, and until then a
            # busy MIG device takes no further pod.
            shared = after in SHARING and before != "mig"
            expected = 0 if after == "vm" else 2 if shared else 1
            assert [it.card_of(uid) for uid in new] == [1 - card] * expected, after
            assert "team/old" in msgspec.json.encode(it.agent.plan.status).decode(), after
            await it.start(old)
            assert it.agent.parts.tenants.state.grant_of(it.allocation(old).tenant) == grant, after

            it.end(old, *new)
            if {before, after} & {"mig", "vm"} and "whole" not in (before, after):
                continue  # These restart the driver's process, so once in each direction is enough.
            await it.choose(*WAYS[after])
            new = await it.fill()
            assert len(new) == (4 if after in SHARING else 2), after
            it.end(*new)


@pytest.mark.parametrize(
    ("before", "old", "after", "new"),
    [
        (sliced(4), 6, sliced(2), 0),
        (sliced(4), 3, sliced(2), 1),
        (sliced(2), 2, sliced(4), 6),
        (sliced(2, enforce=True), 3, sliced(8, enforce=True), 4),
        (sliced(8, enforce=True), 8, sliced(2, enforce=True), 2),
        (by_mps(2), 3, by_mps(8), 4),
        (by_mps(8), 8, by_mps(2), 2),
    ],
    ids=[
        "plain-full",
        "plain-fewer",
        "plain-more",
        "enforced-more",
        "enforced-fewer",
        "mps-more",
        "mps-fewer",
    ],
)
async def test_after_a_change_of_size_the_node_takes_as_many_pods_as_fit(cluster, before, old, after, new):
    async with cluster() as it:
        await it.choose(before)
        for _ in range(old):
            await it.start(await it.place("old"))
        await it.choose(after)
        assert len(await it.fill()) == new


async def test_the_node_stops_counting_old_pods_as_room_once_its_idle_gpu_is_taken(cluster, monkeypatch):
    async with cluster() as it:
        monkeypatch.setattr(type(it.agent.resources), "problem", None)
        await it.choose(*WAYS["fractional"])
        for name in ("one", "two"):
            await it.start(await it.place(name))
        assert it.agent.resources.ceilings() == {}
        await it.choose(*WAYS["whole"])
        assert it.agent.resources.ceilings() == {GPU: 3}
        with pytest.raises(AliquotError, match="no longer offers slot-0"):
            await it.agent.resources.allocate(GPU, ["slot-0"])
        await it.fill()
        assert it.agent.resources.ceilings() == {GPU: 1}


async def test_a_pod_that_was_admitted_in_the_moment_of_an_edit_waits_for_the_one_before(cluster):
    async with cluster("1xA100") as it:
        await it.choose(*WAYS["enforced"])
        late, assignments = await it.place("late"), it.node.assignments
        pod = it.agent.parts.cluster.pods.items[late]
        it.delete_by_force(late)
        await it.choose(*WAYS["whole"])
        await it.start(old := await it.place("old"))
        it.agent.parts.cluster.pods.items[late], it.node.assignments = pod, it.node.assignments + assignments
        with pytest.raises(AliquotError, match="still held by team/old"):
            await it.start(late)
        await it.start(old)
        it.end(old)
        await it.start(late)


async def test_room_is_free_once_the_processes_of_a_deleted_pod_are_gone(cluster, monkeypatch):
    monkeypatch.setattr(claims, "ORPHAN_SECONDS", -1)
    async with cluster("1xA100") as it:
        for way, chosen in WAYS.items():
            await it.choose(*chosen)
            await it.start(old := await it.place("job"))
            others = await it.fill()
            claim, users = f"team/job-{old}", (old,) if it.node.published else None
            assert it.agent.plan.status.claim_users.get(claim) == users, way
            it.delete_by_force(old)
            assert it.agent.plan.status.claim_users.get(claim) == users, way
            assert any("team/job (deleted)" in note for note in it.agent.plan.status.notes), way
            if way == "fractional":
                assert (
                    it.agent.plan.status.gpus[0].ungranted_mib == it.agent.plan.status.gpus[0].memory_mib // 2
                )

            # It has the same name, as under a StatefulSet. And a new agent knows as much as the old.
            new = await it.place("job")
            it.agent.parts.allocations.residents = Residents(it.agent.settings.host, it.agent.settings.proc)
            it.agent.parts.allocations.started.clear()
            with pytest.raises(AliquotError, match=r"team/job \(deleted\)"):
                await it.start(new)
            it.end(old)
            await it.start(new)
            assert claim not in it.agent.plan.status.claim_users, way
            it.end(new, *others)


async def test_a_new_pod_does_not_join_those_on_a_faulty_gpu(cluster):
    async with cluster("1xA100") as it:
        await it.choose(*WAYS["plain"])
        await it.start(old := await it.place("old"))
        new = await it.place("new")
        assert not it.agent.plan.status.gpus[0].affected_pods
        it.agent.parts.health._fail(min(it.allocation(old).shares), Fault("XID 48", probe_at=1e18))
        with pytest.raises(AliquotError, match="XID 48"):
            await it.start(new)
        assert "team/old" in it.agent.plan.status.gpus[0].affected_pods
        await it.start(old)


async def test_a_pod_waits_for_the_memory_that_a_neighbour_holds_above_its_grant(cluster):
    async with cluster("1xA100") as it:
        await it.choose(*WAYS["fractional"])
        await it.start(old := await it.place("old"))
        new, allocation = await it.place("new"), it.allocation(old)
        it.agent.parts.auditor.findings = [Finding(allocation, min(allocation.shares), excess=1000 << 20)]
        with pytest.raises(AliquotError, match="1000 MiB in use outside grants"):
            await it.start(new)
        it.agent.parts.auditor.findings = []
        await it.start(new)


async def test_a_running_tenants_files_come_back_and_so_does_its_booking(cluster):
    async with cluster("1xA100") as it:
        tenants, host = it.agent.parts.tenants, it.agent.settings.host
        for way in ("enforced", "fractional", "mps", "claims"):
            await it.choose(*WAYS[way])
            await it.start(uid := await it.place("job"))
            allocation = it.allocation(uid)
            files = [
                *tenants.files_of(allocation).values(),
                host / f"/run/cdi/aliquot-ticket-{allocation.cdi_id}.json",
            ]
            contents, mps_plan = [path.read_bytes() for path in files], it.agent.parts.mps._plan
            for lost in ([files[0]], [files[1]], [files[2]], files):
                for path in lost:
                    path.unlink()
                await it.node.until(lambda files=files: all(path.exists() for path in files))
                assert [path.read_bytes() for path in files] == contents, way
            # A plan without its server would end the client.
            assert way != "mps" or it.agent.parts.mps._plan == mps_plan
            it.end(uid)


async def test_the_monitor_shows_each_ways_limit_and_names_the_owner_of_a_whole_gpu(cluster):
    async with cluster("1xA100") as it:
        monitor = Monitor(Manager(it.node), it.agent)
        for way in ("whole", *SHARING):
            await it.choose(*WAYS[way])
            await it.start(uid := await it.place("job"))
            (gpu,) = (await monitor._take()).gpus
            (tenant,) = gpu.tenants
            written = it.agent.parts.tenants.state.grant_of(tenant.tenant)
            assert (written is None) == (way in ("whole", "plain")), way
            assert tenant.share.memory == (written and written.shares[gpu.gpu.uuid].memory_limit), way
            assert (tenant.container.pod, tenant.share.mps) == ("job", way == "mps"), way
            assert gpu.owner == (tenant.container if way == "whole" else None), way
            it.end(uid)
