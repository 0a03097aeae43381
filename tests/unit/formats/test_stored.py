"""What a release has stored must open in every later one, so a sample is never edited: add another.

The limiter's two formats are in tests/integration/limiter/test_formats.py.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from aliquot.agent import residents
from aliquot.agent.configs import ConfigChoice
from aliquot.agent.dra import checkpoint
from aliquot.agent.health import Health
from aliquot.agent.mps.files import Plan, Status
from aliquot.agent.settings import Settings
from aliquot.agent.stored import Stored
from aliquot.api.gpunode import read_status
from aliquot.api.pod_grants import GRANT_ANNOTATION, PodGrant, read_grant
from aliquot.core.errors import AliquotError
from aliquot.core.quantities import GIB, MIB
from aliquot.core.shares import Amount, Priority, Share
from aliquot.host.machine import Machine
from aliquot.host.root import Root
from aliquot.maintenance.record import read_node
from aliquot.monitor.snapshot import Limits, read_snapshot
from aliquot.nodesetup.journal import JOURNAL
from aliquot.nodesetup.setup import Setup
from tests.node_config import CRI, lay_out
from tests.pods import container, pod

SAMPLES = Path(__file__).parents[2] / "formats/samples"
NEWER = "has version 2, from a newer Aliquot, and this one reads up to 1: upgrade Aliquot"


def sample(name):
    return (SAMPLES / f"{name}-v1.json").read_text().strip()


def newer(name, version=2):
    """Nothing but the version can be relied on in it."""
    return json.dumps(dict.fromkeys(json.loads(sample(name)), "changed") | {"version": version})


def granted_pod(text):
    return pod(container(), container("trainer"), annotations={GRANT_ANNOTATION: text}, nodeName="node-1")


def test_the_grant_annotation():
    grant = read_grant(granted_pod(sample("grant-annotation")))
    assert grant.shares["main"] == {"GPU-a": Share(3000 * MIB, 25, False, Priority.HIGH)}
    assert grant.shares["trainer"] == {"GPU-b": Share(14912 * MIB, 100, burst=True, whole=True)}
    assert grant.encode() == sample("grant-annotation")
    with pytest.raises(AliquotError, match="has version 3, from a newer Aliquot"):
        read_grant(granted_pod(newer("grant-annotation", 3)))


def test_only_a_grant_that_can_swap_has_version_2():
    text = (SAMPLES / "grant-annotation-v2.json").read_text().strip()
    grant = read_grant(granted_pod(text))
    assert grant.shares == {"main": {"GPU-a": Share(3000 * MIB, swappable=5000 * MIB)}}
    assert PodGrant.of(grant.pod, grant.node, grant.shares).encode() == text
    assert PodGrant.of(grant.pod, grant.node, {"main": {"GPU-a": Share(3000 * MIB)}}).version == 1


def test_the_gpunode():
    stored = json.loads(sample("gpunode"))
    assert json.loads(msgspec.json.encode(read_status(stored))) == stored["status"]
    status = read_status({"status": {"version": 2, "ready": True, "gpus": "changed"}})
    assert (status.ready, status.gpus, status.summary) == (False, (), f"its GPUNode {NEWER}")


def test_a_gpunode_with_an_offer_that_we_do_not_know_has_no_gpus():
    status = read_status(json.loads(sample("gpunode").replace("timeSlicing", "later")))
    assert (status.ready, status.gpus, "'later'" in status.summary) == (False, (), True)


@pytest.mark.parametrize(("name", "field"), [("upgrade", "record"), ("setup", "setup")])
def test_the_annotations_of_a_node(name, field):
    def read(text):
        annotations = {f"aliquot.dev/{name}": text}
        return read_node({"metadata": {"name": "n", "resourceVersion": "1", "annotations": annotations}})

    text = sample(f"{name}-annotation")
    assert msgspec.json.encode(getattr(read(text), field)).decode() == text
    node = read(newer(f"{name}-annotation"))
    assert (node.record, node.problem) == (None, f"annotation aliquot.dev/{name} {NEWER}")


def test_the_host_journal(tmp_path):
    tree = Machine(tmp_path, live=False, sysfs=tmp_path / "sys")
    applied = {
        "/etc/containerd/config.toml": f"version = 2\n\n[{CRI}]\nenable_cdi = true\n",
        "/etc/default/grub": 'GRUB_CMDLINE_LINUX="ro iommu=pt"\n',
        "/etc/modprobe.d/aliquot-nouveau.conf": "blacklist nouveau\n",
    }
    lay_out(tmp_path, applied | {JOURNAL: newer("journal")})
    with pytest.raises(AliquotError, match=NEWER):
        Setup(tree).revert(["gpu"])
    lay_out(tmp_path, {JOURNAL: sample("journal")})
    Setup(tree).revert(["gpu"])
    assert [tree.read(path) for path in applied] == ["version = 2\n", 'GRUB_CMDLINE_LINUX="ro"\n', None]


def test_the_agents_last_good_config(tmp_path, caplog):
    def rules(text):
        lay_out(tmp_path, {"/var/lib/aliquot/config.json": text})
        return [(rule.offer, rule.replicas) for rule in ConfigChoice(Root(tmp_path), "ns").config.rules]

    assert rules(sample("config")) == [("fractional", 7)]
    assert rules(newer("config")) == [] and NEWER in caplog.text


def test_the_agents_health_record(tmp_path, caplog):
    def fault(text):
        lay_out(tmp_path, {"/run/aliquot/health.json": text})
        driver = SimpleNamespace(on_reading=[], on_replaced=[])
        return Health(Settings("n", Root(tmp_path)), driver, lambda: None).fault("GPU-b")

    assert fault(sample("health")).xid == 79
    assert fault(newer("health")) is None and NEWER in caplog.text


def test_the_agents_residents(tmp_path, caplog):
    def deleted(text):
        uid = "11111111-2222-3333-4444-555555555555"
        lay_out(tmp_path, {residents.PATH: text, "/proc/7/cgroup": f"0::/kubepods/pod{uid}/x\n"})
        known = residents.Residents(Root(tmp_path), tmp_path / "proc")
        known.follow([], [])
        return [(each.name, each.grant.amounts(each.pod)) for each in known.pods.values()]

    assert deleted(sample("residents")) == [("team/job (deleted)", {"GPU-a": Amount(3000 * MIB, 0, 1)})]
    assert deleted(newer("residents")) == [] and NEWER in caplog.text


def test_the_claims_checkpoint(tmp_path):
    def read(text):
        lay_out(tmp_path, {checkpoint.PATH: text})
        return checkpoint.Checkpoint(Root(tmp_path))

    stored = read(sample("claims"))
    claim = stored.claims["uid-a"]
    assert claim.tenants[0].allocation.shares == {"GPU-a": Share(2 * GIB, 30)}
    stored.remove("uid-a")
    stored.add(claim)
    assert Root(tmp_path).text(checkpoint.PATH) == sample("claims")
    with pytest.raises(AliquotError, match="has version 3, from a newer Aliquot"):
        read(newer("claims", 3)).add(claim)
    assert Root(tmp_path).text(checkpoint.PATH) == newer("claims", 3)


def test_the_snapshot():
    (use,) = read_snapshot(sample("snapshot").encode(), "the agent").gpus
    assert (use.gpu.uuid, use.xid_counts, use.tenants[0].share) == ("GPU-a", {13: 2}, Limits(GIB, 25))
    with pytest.raises(AliquotError, match=NEWER):
        read_snapshot(newer("snapshot").encode(), "the agent")


@pytest.mark.parametrize(("name", "model"), [("mps-plan", Plan), ("mps-status", Status)])
def test_what_the_agent_and_the_mps_pod_tell_each_other(tmp_path, name, model):
    (path := tmp_path / name).write_text(sample(name))
    Stored(tmp_path / "again", model).save(Stored(path, model).load())
    assert (tmp_path / "again").read_text() == sample(name)
    path.write_text(newer(name))
    assert Stored(path, model).load() is None
