"""The checks that a pod's resize passes, and what the kubelet is told of it."""

import random

import msgspec
import pytest
from msgspec import structs

from aliquot.api.memory_limits import LIMIT_ANNOTATION
from aliquot.api.namespaces import MAX_PRIORITY, NO_RULES, NamespaceRules
from aliquot.api.pod_grants import GRANT_ANNOTATION
from aliquot.api.pods import read_pod
from aliquot.api.quotas import Quota
from aliquot.api.requests import Defaults
from aliquot.core.errors import AliquotError
from aliquot.core.quantities import MIB
from aliquot.core.resizing import Change, covering
from aliquot.core.room import DeviceState, shortage
from aliquot.core.shares import UNLIMITED, Amount, Priority, Share
from aliquot.kube.errors import Forbidden
from aliquot.scheduler import candidates
from aliquot.scheduler.info import read_pod_info
from aliquot.scheduler.resize_client import PodResize
from aliquot.scheduler.resizing import check_resize, host_memory_lacking, wanted_shares
from tests.pods import container, manifest
from tests.unit.scheduler.test_cache import cache_of, free
from tests.unit.scheduler.test_memory_limits import admitted


def job(name, *containers):
    return read_pod_info(read_pod(admitted(manifest(*containers, name=name))), Defaults())


class Running:
    """A pod with 6000 MiB and 30 cores, beside one with 4000 and 50, on a card of 16000."""

    def __init__(self, **rest):
        self.cache = cache_of(n={"cards": 1})
        self.cache.on_pod("", None, self.cache.assume(job("other", container(mem=4000, cores=50)), "n"))
        written = admitted(manifest(container(mem=6000, cores=30), **rest))
        self.info = self.cache.assume(read_pod_info(read_pod(written), Defaults()), "n")
        self.cache.on_pod("", None, self.info)
        written["metadata"]["annotations"][GRANT_ANNOTATION] = self.info.encode_grant()
        self.pod = read_pod(written)

    def check(self, rules=NO_RULES, keys=(), **change):
        change = {key: value * MIB if key.startswith("memory") else value for key, value in change.items()}
        wanted = wanted_shares(self.pod, self.info, "main", Change(**change))
        return check_resize(self.cache, self.pod, self.info, "main", wanted, rules, keys)


def test_growth_has_the_room_and_the_quota_of_a_new_pod():
    running = Running()
    running.cache.recount(running.check(memory=12000, compute=50))
    assert free(running.cache) == [0]
    running.cache.recount(running.info)
    for change, cause in (({"memory": 12001}, "room for 12000 MiB"), ({"compute": 51}, "room for 50%")):
        with pytest.raises(AliquotError, match=cause):
            running.check(**change)
    running.cache.quotas.on_quota("team/q", None, Quota(Amount(11000 * MIB, 100)))
    running.check(memory=7000)
    for change in ({"memory": 7001}, {"priority": Priority.HIGH}):
        with pytest.raises(AliquotError, match="exceeding resource quota"):
            running.check(**change)
    running.cache.quotas.on_quota("team/q", None, Quota(Amount(MIB, UNLIMITED)))
    running.check(memory=1000, compute=40)


@pytest.mark.parametrize(
    ("pod", "more", "cause"),
    [
        ({"labels": {"kueue.x-k8s.io/queue-name": "q"}}, {"memory": 6001}, "Kueue"),
        ({"annotations": {"kueue.x-k8s.io/workload": "w"}}, {"priority": Priority.HIGH}, "Kueue"),
        ({}, {"keys": {"requests.nvidia.com/gpumem"}, "memory": 6001}, "requests.nvidia.com/gpumem"),
        ({}, {"keys": {"requests.nvidia.com/gpucores"}, "compute": 31}, "requests.nvidia.com/gpucores"),
        ({}, {"rules": NamespaceRules({MAX_PRIORITY: "normal"}), "priority": Priority.HIGH}, MAX_PRIORITY),
        ({"annotations": {LIMIT_ANNOTATION: "8000"}}, {"memory_limit": 8500}, "500 MiB more"),
    ],
)
def test_growth_gets_round_nobody_elses_count(pod, more, cause):
    running = Running(**pod)
    with pytest.raises(AliquotError, match=cause):
        running.check(**more)
    running.check(**{key: value for key, value in more.items() if key in ("keys", "rules")}, compute=29)


async def test_a_user_who_may_not_add_host_memory_is_told_of_the_role():
    class Refusing:
        async def patch(self, *_):
            raise Forbidden('User "ed" cannot patch resource "pods/resize" in API group ""', 403)

    pod = Running(annotations={LIMIT_ANNOTATION: "8000"}).pod
    pod = structs.replace(pod, spec=structs.replace(pod.spec, node_name="n"))
    with pytest.raises(AliquotError, match=r"1000 MiB more host memory.*bind the role aliquot-resize"):
        await PodResize(Refusing(), pod, None, Change(memory=5000 * MIB)).run()


async def test_a_container_is_not_restarted_for_more_host_memory():
    pod = Running(annotations={LIMIT_ANNOTATION: "8000"}).pod
    written = msgspec.to_builtins(pod)
    written["spec"]["nodeName"] = "n"
    written["spec"]["containers"][0]["resizePolicy"] = [
        {"resourceName": "memory", "restartPolicy": "RestartContainer"}
    ]
    with pytest.raises(AliquotError, match=r"1000 MiB more host memory.*resizePolicy would restart"):
        await PodResize(None, read_pod(written), None, Change(memory=5000 * MIB)).run()


@pytest.mark.parametrize(("limits", "lacking"), [({}, 0), ({"memory": "2256Mi"}, 1000)])
def test_admitted_host_memory_counts_at_once_unless_a_limit_has_to_be_raised(limits, lacking):
    written = msgspec.to_builtins(Running(annotations={LIMIT_ANNOTATION: "8000"}).pod)
    in_effect = {"requests": {"memory": "2256Mi"}, "limits": limits}
    written["status"]["containerStatuses"] = [
        {"name": "main", "allocatedResources": {"memory": "3256Mi"}, "resources": in_effect}
    ]
    wanted = [Share(5000 * MIB, swappable=3000 * MIB)]
    assert host_memory_lacking(read_pod(written), "main", wanted) == lacking * MIB


def test_a_pod_with_a_claim_is_told_why_it_cannot_be_resized():
    written = manifest(container())
    written["spec"] |= {"nodeName": "n", "resourceClaims": [{"name": "gpu", "resourceClaimName": "gpu"}]}
    with pytest.raises(AliquotError, match="cannot change what a claim was allocated: recreate the claim"):
        PodResize(None, read_pod(written), None, Change(memory=MIB))


def test_freed_room_is_filled_only_once_the_kubelet_has_been_told():
    running = Running()
    cache, (uuid,) = running.cache, running.info.shares["main"]
    cache.on_node("n", None, cache.nodes["n"]._replace(capacity=Amount(16000 * MIB, 100)))
    shrunk = structs.replace(running.info, shares={"main": {uuid: Share(1000 * MIB, 10)}}, resized=True)
    cache.on_pod("", running.info, shrunk)
    filler = job("filler", container(mem=11000, cores=40))
    assert (free(cache), candidates.feasible(cache, filler, ["n"])) == ([11000], [])
    total = cache.total_to_advertise(cache.fleet.get("n"))
    assert total == Amount(21000 * MIB, 120)
    cache.on_node("n", None, cache.nodes["n"]._replace(capacity=total))
    assert candidates.feasible(cache, filler, ["n"]) == ["n"]
    cache.on_pod("", shrunk, None)
    assert (cache.total_to_advertise(cache.fleet.get("n")), cache.resized) == (Amount(16000 * MIB, 100), {})


def test_where_the_covering_share_fits_so_does_either_end():
    chance, fitted = random.Random(1), 0
    for _ in range(500):
        other, old, new = (Share(chance.randint(1, 6), swappable=chance.randint(0, 8)) for _ in range(3))
        card = DeviceState("GPU-a", "T4", 14, booked=other.amount)
        if shortage(card, covering(old, new).amount) is None:
            fitted += 1
            assert [shortage(card, each.amount) for each in (old, new)] == [None, None]
    assert 100 < fitted < 400
