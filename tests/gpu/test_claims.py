"""Claims that share a real card are each held to their own memory."""

import pytest

from tests.e2e.dra import by_claims, create_with_claim, listed
from tests.e2e.node_programs import FILL_AND_HOLD
from tests.e2e.waiting import wait_for
from tests.gpu.shares import NODE, assert_refused_at


@pytest.fixture(scope="module")
def card(cluster, host_gpus):
    """The UUID of the first card, on a node that offers its GPUs to claims."""
    with by_claims(cluster, NODE):
        wait_for(lambda: len(listed(cluster, NODE)) == len(host_gpus), "every GPU to be listed")
        yield host_gpus[0][0]


def test_the_slice_describes_the_real_cards(card, cluster, host_gpus):
    devices = listed(cluster, NODE)
    print(devices[card])
    for uuid, name, _ in host_gpus:
        attributes = devices[uuid]["attributes"]
        assert attributes["productName"]["string"] == name
        assert "Unknown" not in (attributes["brand"]["string"], attributes["architecture"]["string"])


def test_two_claims_on_one_card_are_each_held_to_their_memory(card, pods):
    for gib in (4, 8):
        create_with_claim(pods, f"gib-{gib}", FILL_AND_HOLD, where=f"@.uuid == '{card}'", memory=f"{gib}Gi")
    for gib in (4, 8):
        assert assert_refused_at(pods, f"gib-{gib}", gib)["gpus"] == [card]
    assert [pod["status"]["phase"] for pod in pods.all()] == ["Running"] * 2
