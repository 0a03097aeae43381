"""What `aliquot status` and `why` say of claims."""

import msgspec
import pytest

from aliquot.api.claims import MIG_CLASS
from aliquot.api.gpunode import Offer
from aliquot.documents import Document
from aliquot.explain.check import check_document
from aliquot.explain.snapshot import ClusterSnapshot
from aliquot.explain.status import Room, overview
from aliquot.explain.why import explain
from aliquot.scheduler.cache import Cache
from aliquot.scheduler.settings import SchedulingSettings
from tests.claims import allocated, claim, claiming, config, request, result, using
from tests.e2e.stand_ins import gpu_status, node_manifest
from tests.pods import container, manifest


@pytest.fixture
def snapshot():
    made = ClusterSnapshot(Cache(SchedulingSettings()))
    status = gpu_status("node", offer=Offer.DRA)
    gpus = (msgspec.structs.replace(gpu, device=f"gpu-{gpu.index}", resource="") for gpu in status.gpus)
    statuses = {
        "node": msgspec.structs.replace(status, gpus=tuple(gpus)),
        "plain": gpu_status("plain", cards=0),
    }
    for name, status in statuses.items():
        made.cache.on_gpu_node(name, None, status)
        made.add_node(node_manifest(name, status))
    made.claims.add(allocated("part", result(memory="10000Mi", compute=30), pods=["a", "b"]))
    made.claims.add(allocated("all", result("gpu-1"), pods=["c"]))
    made.claims.add(allocated("monitor", result(admin=True), pods=["d"]))
    return made


def waiting(snapshot):
    spec = claiming(using(container(), "wanted"))
    pod = manifest(*spec["containers"], resourceClaims=spec["resourceClaims"]) | {
        "status": {"phase": "Pending"}
    }
    snapshot.add_pod(pod)
    return pod


def test_status(snapshot):
    cluster = overview(snapshot)
    assert cluster.largest_share == Room(6000, 70)
    assert [
        [(t.claim, t.pod, t.memory_mib, t.cores) for t in gpu.tenants] for gpu in cluster.nodes[0].gpus
    ] == [
        [("team/part", "team/a, team/b", 10000, 30)],
        [("team/all", "team/c", 16000, 100)],
    ]


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        (request(memory="6000Mi", compute=70), None),
        (request(memory="6001Mi"), "no room for"),
        (request(memory="1Mi", compute=71), "no room for"),
        (request(), "no room for"),
        (request(memory="2500Mi", count=3), "room for only 2 of the 3 devices of"),
        (request(kind=MIG_CLASS), "no room for"),
    ],
)
def test_why(snapshot, asked, reason):
    snapshot.claims.add(claim("wanted", asked))
    node, plain = explain(snapshot, waiting(snapshot)).nodes
    assert node.reasons == ([f"the node has {reason} claim wanted"] if reason else [])
    assert node.would_fit == ("up to 6000 MiB and 70 cores" if reason else "")
    assert "aliquot.dev/dra=true" in plain.reasons[0]
    assert overview(snapshot).waiting == ["team/job"]


@pytest.mark.parametrize(("second", "fits"), [("2000Mi", True), ("2001Mi", False)])
def test_why_adds_up_a_claims_requests(snapshot, second, fits):
    snapshot.claims.add(claim("wanted", request(memory="4000Mi"), request(memory=second)))
    assert explain(snapshot, waiting(snapshot)).nodes[0].fits == fits


def test_memory_that_is_set_aside_is_not_free(snapshot):
    status = snapshot.cache.gpu_nodes["node"]
    gpus = tuple(msgspec.structs.replace(gpu, set_aside_mib=2000) for gpu in status.gpus)
    snapshot.cache.on_gpu_node("node", status, msgspec.structs.replace(status, gpus=gpus))
    card = overview(snapshot).nodes[0].gpus[0]
    assert (card.room, card.headroom_mib) == (Room(4000, 70), 2000)
    snapshot.claims.add(claim("wanted", request(memory="4001Mi")))
    assert not explain(snapshot, waiting(snapshot)).nodes[0].fits


@pytest.mark.parametrize(
    ("configs", "refused"),
    [
        ([config(memoryLimit="1Gi")], True),
        ([config("gpu", memoryLimit="1Gi"), config(burst=True)], True),
        ([config("other", memoryLimit="1Gi")], False),
        ([config(memoryLimit="1Gi"), config("gpu", memoryLimit="2Gi")], False),
    ],
)
def test_a_memory_limit_below_the_booking_is_refused_before_the_claim_is_placed(configs, refused):
    wanted = claim("wanted", request(memory="2Gi"), configs=configs) | {"kind": "ResourceClaim"}
    error = check_document(Document.of(wanted, "claim")).error
    assert ("request gpu books 2 GiB" in error) if refused else not error


def test_why_promises_nothing_about_selectors(snapshot):
    asked = request(memory="1Gi")
    asked["exactly"]["selectors"] = [{"cel": {"expression": "false"}}]
    snapshot.claims.add(claim("wanted", asked))
    assert "perhaps not on a device that its claim selects" in explain(snapshot, waiting(snapshot)).summary


def test_why_names_a_missing_claim(snapshot):
    assert "team/wanted, which does not exist" in explain(snapshot, waiting(snapshot)).summary


@pytest.mark.parametrize(
    ("bound", "named"),
    [
        ('compareTo(quantity("40Gi")) >= 0', True),
        ("isGreaterThan(quantity('40Gi'))", True),
        ('compareTo(quantity("40Gi")) < 0', False),
        ('compareTo(quantity("40Gi")) >= 0 || true', False),
    ],
)
def test_a_selector_on_memory_that_no_card_meets_is_named(snapshot, bound, named):
    wanted = claim("wanted", request(where=f'device.capacity["gpu.nvidia.com"].memory.{bound}', memory="1Gi"))
    snapshot.claims.add(wanted)
    reasons = explain(snapshot, waiting(snapshot)).nodes[0].reasons
    assert any("with 40960Mi of memory, and the node's largest lists" in each for each in reasons) is named
    warnings = check_document(Document.of(wanted | {"kind": "ResourceClaim"}, "claim")).warnings
    assert any("write 36Gi" in each for each in warnings) is named


def test_a_monitor_fits_booked_cards_and_books_nothing(snapshot):
    asked = request()
    asked["exactly"] |= {"allocationMode": "All", "adminAccess": True}
    snapshot.claims.add(claim("wanted", asked))
    found = explain(snapshot, waiting(snapshot))
    assert found.nodes[0].fits and "booking nothing" in found.asks[0]
