"""MIG layouts on a node of the development cluster."""

from aliquot.api.mig.goals import CONFIG_LABEL, STATE_LABEL
from aliquot.kube.kinds import CLUSTER_POLICIES
from tests.e2e.cluster import POLICY
from tests.e2e.waiting import wait_for


def settle(cluster, node, name, state="success", saying=""):
    """Waits until the node has come to that state with that layout, and has those words in its message."""

    def status():
        mig = cluster.gpu_node(node).get("mig", {})
        assert (mig.get("config"), mig.get("state")) == (name, state), mig
        assert saying in mig.get("message", ""), mig
        return True

    wait_for(status, f"{name} to reach {state}")
    assert cluster.labels(node)[STATE_LABEL] == state


def lay_out(cluster, node, name, state="success", saying=""):
    cluster.label(node, {CONFIG_LABEL: name})
    settle(cluster, node, name, state, saying)


def set_policy(cluster, strategy, config_map=None):
    spec = {
        "mig": strategy and {"strategy": strategy},
        "migManager": config_map and {"config": {"name": config_map}},
    }
    cluster.patch(CLUSTER_POLICIES, POLICY, {"spec": spec})
