"""The chart as a bundle carries it, and fitting that to a cluster. Pure."""

import re
from collections.abc import Mapping

import msgspec

from aliquot.core.errors import InputError
from aliquot.kube import kinds
from aliquot.kube.kinds import Kind, Object

OPERATOR = "aliquot-operator"
MANAGED_BY = "app.kubernetes.io/managed-by"
INSTALLED = f"{MANAGED_BY}={OPERATOR}"
"""Selects what the operator has made."""
BUNDLED_LABEL = "aliquot.dev/bundled"
"""On the CRDs that OLM has installed. It needs them for as long as the operator is there."""
NODE_POD = "aliquot-uninstall"
"""The ConfigMap with the pod that cleans a node. It is made first and removed last."""
ANY_NAMESPACE = "namespace-of-the-operator"
ANY_VERSION = "v1.999.999"
"""The chart is rendered with these two, which are then replaced."""
SCHEDULER_IMAGE = "ALIQUOT_SCHEDULER_IMAGE"
# The chart gives these only to some versions, and says why.
_SCHEDULER_FLAGS = (
    (r"v1\.3[1-6]\.", "--pod-max-in-unschedulable-pods-duration=30s"),
    (r"v1\.3[3-6]\.", "--feature-gates=SchedulerAsyncPreemption=false"),
)

_RBAC, _ADMISSION = "rbac.authorization.k8s.io/v1", "admissionregistration.k8s.io/v1"
DEVICE_CLASSES = Kind("resource.k8s.io/v1", "DeviceClass", "deviceclasses", optional=True)
KINDS = (
    kinds.CONFIG_MAPS,
    Kind("v1", "ServiceAccount", "serviceaccounts", namespaced=True),
    kinds.SECRETS,
    kinds.RESOURCE_QUOTAS,
    Kind("v1", "Service", "services", namespaced=True),
    Kind(_RBAC, "ClusterRole", "clusterroles"),
    Kind(_RBAC, "ClusterRoleBinding", "clusterrolebindings"),
    Kind(_RBAC, "Role", "roles", namespaced=True),
    Kind(_RBAC, "RoleBinding", "rolebindings", namespaced=True),
    Kind(_ADMISSION, "ValidatingAdmissionPolicy", "validatingadmissionpolicies"),
    Kind(_ADMISSION, "ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings"),
    DEVICE_CLASSES,
    Kind("monitoring.coreos.com/v1", "ServiceMonitor", "servicemonitors", namespaced=True, optional=True),
    Kind("monitoring.coreos.com/v1", "PrometheusRule", "prometheusrules", namespaced=True, optional=True),
    kinds.DISRUPTION_BUDGETS,
    kinds.MUTATING_WEBHOOKS,
    kinds.DEPLOYMENTS,
    kinds.DAEMON_SETS,
)
"""All that the operator makes, in order. No agent starts before the policies that confine it."""


class Contents(msgspec.Struct, frozen=True):
    """The chart's objects for each kind of cluster. Only the image of the same bundle reads it."""

    kubernetes: list[Object]
    openshift: list[Object]


def kind_of(obj: Object) -> Kind:
    for kind in KINDS:
        if (kind.api_version, kind.name) == (obj["apiVersion"], obj["kind"]):
            return kind
    raise InputError(f"the operator cannot install a {obj['kind']}: add that kind to {__name__}.KINDS")


def objects_for(
    text: str, namespace: str, version: str, openshift: bool, environment: Mapping[str, str]
) -> list[Object]:
    """In the order of applying. `version` is the API server's, and `environment` the operator's."""
    # Distributions add to the version, as in v1.34.1+a1b2c3.
    plain_version = re.split(r"[-+]", version)[0]
    try:
        text = text.replace(ANY_NAMESPACE, namespace).replace(ANY_VERSION, plain_version)
        contents = msgspec.json.decode(text, type=Contents)
    except msgspec.DecodeError as error:
        raise InputError(f"the bundle's chart cannot be read ({error}): reinstall the operator") from error
    objects = contents.openshift if openshift else contents.kubernetes
    settings = {name: value for name, value in environment.items() if name.startswith("ALIQUOT_")}
    for obj in objects:
        if kind_of(obj) in (kinds.DEPLOYMENTS, kinds.DAEMON_SETS):
            _configure(obj["spec"]["template"], settings, plain_version)
        elif obj["metadata"]["name"] == NODE_POD:
            _configure(pod := msgspec.json.decode(obj["data"]["pod"]), settings, plain_version)
            obj["data"]["pod"] = msgspec.json.encode(pod).decode()
    return sorted(objects, key=lambda obj: (KINDS.index(kind_of(obj)), obj["metadata"]["name"] != NODE_POD))


def _configure(pod: Object, settings: dict[str, str], version: str) -> None:
    """A Subscription can set only the operator's variables, so each replaces the chart's of that name."""
    for container in pod["spec"]["containers"]:
        if container["name"] == "scheduler":
            container["image"] = settings.get(SCHEDULER_IMAGE) or container["image"]
            tagged = re.search(r":(v1\.\d+\.)", container["image"])
            release = tagged[1] if tagged else version
            container["command"] += [flag for known, flag in _SCHEDULER_FLAGS if re.match(known, release)]
        for variable in container.get("env", ()):
            if variable["name"] in settings:
                # The kubelet would expand $(NAME) a second time.
                variable["value"] = settings[variable["name"]].replace("$", "$$")
