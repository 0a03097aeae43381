"""Pods for tests."""

import yaml

from aliquot.kube.kinds import NAMESPACES, PODS, Kind
from tests.e2e.cluster import REPO, Refused
from tests.e2e.waiting import wait_for

IMAGE = "localhost/aliquot:dev"
BUSYBOX = "localhost/busybox:local"
SLEEP = ("sleep", "infinity")
ONE_GPU = {"nvidia.com/gpu": 1}
SERVICE_ACCOUNTS = Kind("v1", "ServiceAccount", "serviceaccounts", namespaced=True)
VECTOR_ADD = yaml.safe_load((REPO / "examples/vector-add.yaml").read_text())["spec"]["containers"][0][
    "command"
]
"""Prints the GPU's name and UUID, then `Test PASSED`."""
RESTRICTED = {
    "runAsNonRoot": True,
    "runAsUser": 1000,
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


def container(name="main", command=SLEEP, limits=ONE_GPU, image=IMAGE, **fields):
    resources = {"limits": {resource: str(amount) for resource, amount in (limits or {}).items()}}
    basics = {"name": name, "image": image, "imagePullPolicy": "Never", "command": list(command)}
    return {**basics, "resources": resources, **fields}


GATE = container("gate", ("sh", "-c", "until [ -e /tmp/open ]; do sleep 0.1; done"), limits=None)
"""An init container that holds its pod back until `Pods.open_gate`."""


class Pods:
    """Pods in a namespace of their own. As a context manager, it ends once they are all gone."""

    def __init__(self, cluster, labels=None):
        self.cluster = cluster
        namespace = cluster.create(NAMESPACES, {"metadata": {"generateName": "test-", "labels": labels}})
        self.namespace = namespace["metadata"]["name"]
        wait_for(
            lambda: cluster.find(SERVICE_ACCOUNTS, "default", self.namespace), "an account", interval=0.05
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.clear()
        self.cluster.delete(NAMESPACES, self.namespace)

    def create(self, name, command=SLEEP, limits=ONE_GPU, node=None, image=IMAGE, annotations=None, **spec):
        """`node` becomes a selector, so the pod is still scheduled. `spec` adds or replaces fields."""
        basics = {
            "containers": [container("main", command, limits, image)],
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 0,
            "automountServiceAccountToken": False,
            "nodeSelector": {"kubernetes.io/hostname": node} if node else {},
        }
        metadata = {"name": name, "namespace": self.namespace, "annotations": annotations}
        return self.cluster.create(PODS, {"metadata": metadata, "spec": basics | spec})

    def admitted(self, limits):
        """The limits that the webhook would leave a pod with. No pod is made."""
        pod = {"metadata": {"name": "trial"}, "spec": {"containers": [container(limits=limits)]}}
        made = self.cluster.call("POST", PODS.path(namespace=self.namespace), pod, dryRun="All")
        return made["spec"]["containers"][0]["resources"]["limits"]

    def wait_for_quota(self, too_much):
        """The webhook and the scheduler each have a watch of their own."""

        def refuses():
            try:
                self.admitted(too_much)
            except Refused as refusal:
                return "exceeding resource quota" in str(refusal)
            return False

        def counted():
            return self.cluster.metric("hami_resource_quota_limit", "namespace", "controller")

        wait_for(refuses, "the webhook to see the quota")
        wait_for(lambda: self.namespace in counted(), "the scheduler to see the quota")

    def give_controller(self, name):
        """Aliquot evicts only pods that have one. This one makes no new pod."""
        uid = self.cluster.get(NAMESPACES, self.namespace)["metadata"]["uid"]
        owner = {"apiVersion": "v1", "kind": "Namespace", "name": self.namespace, "uid": uid}
        patch = {"metadata": {"ownerReferences": [owner | {"controller": True}]}}
        self.cluster.patch(PODS, name, patch, self.namespace)

    def get(self, name):
        return self.cluster.get(PODS, name, self.namespace)

    def all(self):
        return self.cluster.list(PODS, self.namespace)

    def wait(self, name, phase="Running"):
        """Returns the pod. Fails at once if it ends in another phase."""

        def settled():
            pod = self.get(name)
            assert pod["status"]["phase"] in (phase, "Succeeded", "Failed"), pod["status"]
            return pod

        pod = wait_for(settled, f"{name} to be {phase}")
        status = pod["status"]
        assert status["phase"] == phase, (
            f"{name} {status['phase']}: {status.get('message') or self.logs(name)}"
        )
        return pod

    def logs(self, name, container=""):
        return self.cluster.call("GET", PODS.path(name, self.namespace, "log"), container=container)

    def output(self, name):
        """Waits for the pod to succeed, and returns what it printed."""
        self.wait(name, "Succeeded")
        return self.logs(name)

    def run(self, name, command, **options):
        self.create(name, command, **options)
        return self.output(name)

    def exec(self, name, *command, container=None, **options):
        which = ["--container", container] if container else []
        return self.cluster.kubectl(
            "exec", "--namespace", self.namespace, name, *which, "--", *command, **options
        )

    def open_gate(self, name):
        def opened():
            # The container's end can kill the command that caused it, so its status says nothing.
            self.exec(name, "touch", "/tmp/open", container=GATE["name"], check=False)
            states = [each["state"] for each in self.get(name)["status"].get("initContainerStatuses", ())]
            return any(state.get("terminated", {}).get("exitCode") == 0 for state in states)

        wait_for(opened, f"the gate of {name} to open")

    def delete(self, *names):
        """Waits until the pods are gone. With a grace period of 0 they would vanish while still running."""
        for name in names:
            self.cluster.delete(PODS, name, self.namespace, gracePeriodSeconds=1)
        wait_for(lambda: not set(names) & {pod["metadata"]["name"] for pod in self.all()}, f"{names} to go")

    def clear(self):
        self.delete(*(pod["metadata"]["name"] for pod in self.all()))
