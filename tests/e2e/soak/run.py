"""The soak's steps: pods come and go under a fault, and the cluster settles."""

import random
import re
import time
from contextlib import suppress

import pytest

from tests.e2e.cluster import Refused
from tests.e2e.soak.faults import FAULTS
from tests.e2e.soak.modes import FRACTIONAL, MODES, STATE_FOLDER, assert_offers_everything
from tests.e2e.soak.tenants import Tenants
from tests.e2e.waiting import DEADLINE, wait_for, wait_until_equal

MOST_VISITORS = 7
# Large enough for a few of them to overfill two T4s, so that pods wait for each other's room.
SIZES_MIB = (2000, 9000)


class Soak:
    """One witness of each mode runs throughout and must never notice. The other pods are visitors."""

    def __init__(self, pods, seed):
        self.cluster = pods.cluster
        self.chance = random.Random(seed)
        self.tenants = Tenants(pods)
        self.witnesses = [self.tenants.start(mode, SIZES_MIB[0]) for mode in MODES]
        self._containers = self._witness_containers()
        self._files = self._node_files()

    def shuffled(self, faults=FAULTS):
        return self.chance.sample(sorted(faults), len(faults))

    def suffer(self, fault, node=None):
        node = node or self.chance.choice(sorted(self.cluster.gpus))
        print(f"{time.strftime('%T')} {fault}, on {node}", flush=True)
        self._come_and_go(node)
        with FAULTS[fault](self.cluster, node, set(map(self.tenants.gpu_of, self.witnesses))):
            for _ in range(3):
                self._come_and_go(node)

    def settle(self, timeout=DEADLINE):
        """Returns once every visitor has had its turn and gone, and a new pod of each mode has run."""
        unproven = list(MODES)
        trials = {}

        def settled():
            visitors = self._visitors()
            for name, pod in visitors.items():
                # The kubelet fails for good a pod that comes while no plugin is registered.
                done = name in self.tenants.reports or pod["status"]["phase"] == "Failed"
                if done and "deletionTimestamp" not in pod["metadata"]:
                    self.tenants.delete(name)
            assert_offers_everything(self.cluster)
            for mode in list(unproven):
                if trials.get(mode) in self.tenants.reports:
                    unproven.remove(mode)
                elif trials.get(mode) not in visitors:
                    trials[mode] = self.tenants.create(mode, SIZES_MIB[0])
            assert not unproven and not visitors, {name: pod["status"] for name, pod in visitors.items()}
            return True

        wait_for(settled, "the cluster to settle", timeout)

    def check_nothing_is_harmed_or_left(self):
        before = {name: self.tenants.reports[name]["number"] for name in self.witnesses}

        def all_go_on():
            self.tenants.check()
            return all(self.tenants.reports[name]["number"] > number for name, number in before.items())

        wait_for(all_go_on, "the witnesses to go on")
        if (now := self._witness_containers()) != self._containers:
            pytest.fail(f"a witness was restarted: {self._containers} became {now}")
        wait_until_equal(self._node_files, self._files, "the nodes to forget the pods that are gone")
        granted = {self.tenants.gpu_of(self.witnesses[MODES.index(FRACTIONAL)]): SIZES_MIB[0] << 20}
        wait_until_equal(self._booked, granted, "the controller to forget them too")

    def _booked(self):
        cards = self.cluster.metric("hami_gpu_memory_allocated_bytes", "device_uuid", "controller")
        return {uuid: size for uuid, size in cards.items() if size}

    def _come_and_go(self, node):
        with suppress(Refused):
            staying = [
                name for name, pod in self._visitors().items() if "deletionTimestamp" not in pod["metadata"]
            ]
            if len(staying) >= MOST_VISITORS:
                for name in self.chance.sample(staying, 2):
                    self.tenants.delete(name)
        mode = self.chance.choice([each for each in MODES if each.node == node])
        self.tenants.create(mode, self.chance.randrange(*SIZES_MIB))
        time.sleep(self.chance.random())

    def _visitors(self):
        return {name: pod for name, pod in self.tenants.check().items() if name not in self.witnesses}

    def _witness_containers(self):
        statuses = (self.tenants.pods.get(name)["status"]["containerStatuses"][0] for name in self.witnesses)
        return [(status["containerID"], status["state"]) for status in statuses]

    def _node_files(self):
        """Those that are named after a pod, a claim or a ticket."""
        found = ("find", "/run/cdi", STATE_FOLDER, "/var/lib/aliquot")
        return {
            node: set(
                re.findall(r".*(?:[0-9a-f]{32}|[0-9a-f-]{36}_|claim-).*", self.cluster.on(node, *found))
            )
            for node in self.cluster.gpus
        }
