"""A development cluster, as tests and benchmarks drive it."""

import base64
import ctypes
import json
import os
import ssl
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from aliquot.api.pods import parse_quantity
from aliquot.controller.crd_definitions import define
from aliquot.kube.kinds import CLUSTER_POLICIES, CONFIG_MAPS, EVENTS, GPU_NODES, LEASES, NODES, PODS, SECRETS
from tests.e2e.waiting import wait_for

REPO = Path(__file__).resolve().parents[2]
DEFAULT_STATE = Path(os.environ.get("STATE") or Path(tempfile.gettempdir(), "aliquot-cluster")).resolve()
API_SERVER = "https://198.18.0.1:443"
POLICY = "gpu-cluster-policy"
CONFIG_LABEL = "nvidia.com/device-plugin.config"
CLONE_NEWNET = 0x40000000
VERSION = tuple(map(int, (os.environ.get("K8S_VERSION") or "1.34").split(".")[:2]))
HAS_CLAIMS = VERSION >= (1, 34)
NO_CLAIMS = "this Kubernetes has no DRA"


def needs_claims():
    """The only reason for which a cluster test may be skipped. It never holds for the default version."""
    if not HAS_CLAIMS:
        pytest.skip(NO_CLAIMS)


def foreign_crd(kind):
    """As another operator would install it."""
    any_object = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    return {**define(kind, [], spec=any_object), "metadata": {"name": kind.crd_name}}


class Refused(AssertionError):
    """The API server refused a call, or did not answer. `wait_for` tries again after one."""

    def __init__(self, message, status=0):
        super().__init__(message)
        self.status = status


def _enter_network(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), f"cannot enter {file.name}")


class Cluster:
    def __init__(self, state=DEFAULT_STATE):
        self.state = Path(state)
        self.kubeconfig = self.state / "run/pki/admin.conf"

    @classmethod
    @contextmanager
    def started(cls, name, *command, **environment):
        """A second cluster: `started("api", "control-plane")` or `started("t4", "up", GPUS="1xT4")`."""
        cluster = cls(f"{DEFAULT_STATE}-{name}")
        cluster.dev("down")
        try:
            cluster.dev(*command, **environment)
            yield cluster
        finally:
            cluster.dev("down")

    @property
    def is_up(self):
        return (self.state / "run/netns/1").exists()

    @property
    def namespace(self):
        return (self.state / "run/namespace").read_text().strip()

    @property
    def gpus(self):
        """The words of GPUS, by node."""
        words = (self.state / "run/gpus").read_text().split()
        return {f"node-{number}": word for number, word in enumerate(words, 1)}

    # Commands

    def dev(self, *arguments, stdin=None, check=True, **environment):
        """Runs `dev/cluster`. Returns its output, or with `check=False` the finished process."""
        environment = {**os.environ, "STATE": str(self.state), **environment}
        command = [REPO / "dev/cluster", *map(str, arguments)]
        done = subprocess.run(command, input=stdin or "", env=environment, capture_output=True, text=True)
        if not check:
            return done
        assert done.returncode == 0, f"{arguments} ended with {done.returncode}:\n{done.stdout}{done.stderr}"
        return done.stdout

    def kubectl(self, *arguments, **options):
        return self.dev("connect", "kubectl", *arguments, **options)

    def helm(self, *arguments, **options):
        return self.dev("connect", "helm", "--namespace", self.namespace, *arguments, **options)

    def on(self, node, *command, **options):
        """Runs a command on a node, whose /etc, /usr, /var/lib, /run and /dev are its own."""
        return self.dev("exec", *command, NODE=node, **options)

    @contextmanager
    def network(self):
        """Puts this thread in the cluster's network, from where pods and the API server can be reached."""
        with Path("/proc/thread-self/ns/net").open() as home, (self.state / "run/netns/1").open() as inside:
            _enter_network(inside)
            try:
                yield
            finally:
                _enter_network(home)

    # The API server

    @cached_property
    def _http(self):
        pki = self.kubeconfig.parent
        context = ssl.create_default_context(cafile=pki / "ca.crt")
        context.load_cert_chain(pki / "admin.crt", pki / "admin.key")
        return httpx2.Client(base_url=API_SERVER, verify=context, trust_env=False, timeout=60)

    def call(self, method, path, body=None, content_type="application/json", **query):
        if path.startswith("/apis/resource.k8s.io/"):
            needs_claims()
        content = None if body is None else json.dumps(body)
        try:
            with self.network():
                headers = {"Content-Type": content_type}
                response = self._http.request(method, path, content=content, params=query, headers=headers)
        except httpx2.TransportError as error:
            raise Refused(f"{method} {path}: {error!r}") from error
        if response.is_error:
            raise Refused(f"{method} {path}: {response.text}", response.status_code)
        return response.json() if "json" in response.headers.get("Content-Type", "") else response.text

    def get(self, kind, name, namespace=""):
        return self.call("GET", kind.path(name, namespace))

    def find(self, kind, name, namespace=""):
        try:
            return self.get(kind, name, namespace)
        except Refused as refusal:
            if refusal.status != 404:
                raise
            return None

    def list(self, kind, namespace="", labels="", fields=""):
        path = kind.path(namespace=namespace)
        return self.call("GET", path, labelSelector=labels, fieldSelector=fields)["items"]

    def create(self, kind, obj):
        typed = {"apiVersion": kind.api_version, "kind": kind.name, **obj}
        return self.call("POST", kind.path(namespace=obj["metadata"].get("namespace", "")), typed)

    def patch(self, kind, name, patch, namespace="", subresource=""):
        return self.call(
            "PATCH", kind.path(name, namespace, subresource), patch, "application/merge-patch+json"
        )

    def delete(self, kind, name, namespace="", **query):
        try:
            self.call("DELETE", kind.path(name, namespace), propagationPolicy="Background", **query)
        except Refused as refusal:
            if refusal.status != 404:
                raise

    def events(self, about):
        """The messages of the events about any object of that name."""
        return [
            event.get("message", "") for event in self.list(EVENTS, fields=f"involvedObject.name={about}")
        ]

    # Nodes

    def labels(self, node):
        return self.get(NODES, node)["metadata"]["labels"]

    def label(self, node, labels):
        self.patch(NODES, node, {"metadata": {"labels": labels}})

    def allocatable(self, node, resource="nvidia.com/gpu"):
        return int(parse_quantity(self.get(NODES, node)["status"]["allocatable"].get(resource, 0)))

    def gpu_node(self, node):
        return self.get(GPU_NODES, node).get("status", {})

    def wait_offering(self, node, count, resource="nvidia.com/gpu"):
        """The kubelet writes this count, so the node's labels and its GPUNode may still be the old ones."""
        wait_for(lambda: self.allocatable(node, resource) == count, f"{node} to offer {count} {resource}")

    def settled_count(self, node, resource="nvidia.com/gpu"):
        """What the node offers once the kubelet and the agent agree, which they do not after a restart."""

        def agreed():
            status = self.gpu_node(node)
            assert status["ready"], status
            offered = [gpu for gpu in status["gpus"] if gpu["offer"] != "none"]
            count = sum(gpu["replicas"] for gpu in offered if gpu["resource"] == resource)
            assert self.allocatable(node, resource) == count, status
            return [count]

        return wait_for(agreed, f"{node} to count the GPUs of its GPUNode")[0]

    @contextmanager
    def configured(self, configs):
        """Gives nodes device-plugin configs, `{node: text}`, and waits until each is in use.

        Afterwards it waits until they offer their GPUs as before, so delete your pods inside the block.
        """
        name, before = "test-configs", {node: self.settled_count(node) for node in configs}

        def choose(config_map, keys):
            self.patch(CLUSTER_POLICIES, POLICY, {"spec": {"devicePlugin": {"config": {"name": config_map}}}})
            for node, key in keys.items():
                self.label(node, {CONFIG_LABEL: key})

        def in_use():
            return {node: self.gpu_node(node).get("config", {}).get("key") for node in configs}

        self.delete(CONFIG_MAPS, name, self.namespace)
        self.create(CONFIG_MAPS, {"metadata": {"name": name, "namespace": self.namespace}, "data": configs})
        try:
            choose(name, {node: node for node in configs})
            wait_for(lambda: in_use() == {node: node for node in configs}, "the configs to be in use")
            yield name
        finally:
            choose("", dict.fromkeys(configs))
            wait_for(lambda: not any(in_use().values()), "the configs to be dropped")
            self.delete(CONFIG_MAPS, name, self.namespace)
            for node, count in before.items():
                self.wait_offering(node, count)

    # Our own pods, and the daemons

    def our_pods(self, component, node=""):
        labels = f"app.kubernetes.io/name=aliquot,app.kubernetes.io/component={component}"
        pods = self.list(PODS, self.namespace, labels, f"spec.nodeName={node}" if node else "")
        return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]

    def ready_pod(self, component, node=""):
        """Waits for a ready agent or controller, and returns it."""

        def ready():
            for pod in self.our_pods(component, node):
                if any(
                    c["type"] == "Ready" and c["status"] == "True"
                    for c in pod["status"].get("conditions", ())
                ):
                    return pod
            return None

        return wait_for(ready, f"a ready {component} {node}")

    def metrics_token(self):
        secret = self.get(SECRETS, "aliquot-metrics", self.namespace)
        return base64.b64decode(secret["data"]["token"]).decode()

    def ask_for_metrics(self, component, node="", token=None, path="metrics"):
        """Calls the pod's own address, as any other pod could. Returns the response."""
        address = self.ready_pod(component, node)["status"]["podIP"]
        url = f"http://{address}:{ {'agent': 9400, 'controller': 8080}[component] }/{path}"
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        try:
            with self.network():
                return httpx2.get(url, headers=headers, trust_env=False, timeout=60)
        except httpx2.TransportError as error:
            raise Refused(f"GET {url}: {error!r}") from error

    def scrape(self, component, node=""):
        response = self.ask_for_metrics(component, node, self.metrics_token())
        if response.is_error:
            raise Refused(f"the {component}'s metrics: {response.text}", response.status_code)
        return response.text

    def metric(self, name, by, component, node=""):
        """The values of one metric, by a label."""
        families = text_string_to_metric_families(self.scrape(component, node))
        return {
            one.labels.get(by): one.value for each in families for one in each.samples if one.name == name
        }

    def leader(self):
        return self.get(LEASES, "aliquot-controller", self.namespace)["spec"].get("holderIdentity")

    def kill(self, daemon, node="node-1"):
        """SIGKILL for `kubelet`, `containerd`, `apiserver`, `agent` or `controller`. Each restarts by itself.

        It returns at once. Killing an agent or a controller that is not running does nothing.
        """
        if daemon not in ("agent", "controller"):
            self.dev("kill", daemon, NODE=node)
            return
        for pod in self.our_pods(daemon, node if daemon == "agent" else ""):
            for container in pod["status"].get("containerStatuses", ()):
                if container["name"] == daemon and "running" in container["state"]:
                    task = container["containerID"].removeprefix("containerd://")
                    kill = ["ctr", "-n", "k8s.io", "tasks", "kill", "--all", "--signal=SIGKILL", task]
                    self.on(pod["spec"]["nodeName"], *kill, check=False)

    @contextmanager
    def agent_asleep(self, node):
        self.ready_pod("agent", node)
        _, processes = wait_for(lambda: self.process_ids("agent", node), "the agent's processes")
        # By ID and not through containerd, which may be down when it is time to wake them.
        self.on(node, "sh", "-c", 'kill -s STOP "$@"', "sh", *processes, check=False)
        try:
            yield
        finally:
            self.on(node, "sh", "-c", 'kill -s CONT "$@"', "sh", *processes, check=False)

    def process_ids(self, component, node=""):
        """The node of the agent or the controller, and the IDs there of its container's processes."""
        pod = self.ready_pod(component, node)
        (container,) = (each for each in pod["status"]["containerStatuses"] if each["name"] == component)
        task, node = container["containerID"].removeprefix("containerd://"), pod["spec"]["nodeName"]
        listing = self.on(node, "ctr", "-n", "k8s.io", "tasks", "ps", task)
        return node, [line.split()[0] for line in listing.splitlines()[1:]]

    def restart(self, component, node=""):
        """Kills the agent or the controller, and waits until its next process is ready."""
        pod = self.ready_pod(component, node)

        def container():
            statuses = self.get(PODS, pod["metadata"]["name"], self.namespace)["status"]["containerStatuses"]
            return next(status for status in statuses if status["name"] == component)

        killed = container()["containerID"]
        self.kill(component, node)
        wait_for(lambda: (now := container())["containerID"] != killed and now["ready"], f"a new {component}")

    def describe(self):
        """What helps most when a test has failed."""
        ours = ["--namespace", self.namespace, "--selector", "app.kubernetes.io/name=aliquot"]
        commands = [
            ["get", "pods,gpunodes,clusterpolicies", "--all-namespaces", "--output", "wide"],
            [
                "get",
                "events",
                "--all-namespaces",
                "--field-selector",
                "type=Warning,reason!=MissingClusterDNS",
            ],
            ["logs", *ours, "--all-containers", "--prefix", "--tail", "40"],
        ]
        return "\n".join(self.kubectl(*command, check=False).stdout[-12000:] for command in commands)
