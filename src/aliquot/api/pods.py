"""The few fields of a Pod that GPU sharing depends on, and the way Kubernetes adds them up."""

import re
from collections.abc import Iterator, Mapping
from fractions import Fraction
from functools import lru_cache
from typing import Any

import msgspec

from aliquot.core.errors import InputError

Quantity = int | Fraction
"""An int wherever it can be, which is many times faster."""


class _Part(msgspec.Struct, rename="camel", kw_only=True, gc=False):
    """Decodes straight from the API server's JSON, and drops every field that is not named."""


class UsedClaim(_Part):
    """A container's reference to a `PodClaim`. Without `request` it uses all of that claim."""

    name: str = ""
    request: str = ""


class Resources(_Part):
    """Requests and limits, with each quantity as it was written."""

    limits: dict[str, str | int] = {}
    requests: dict[str, str | int] = {}
    claims: tuple[UsedClaim, ...] = ()


class Variable(_Part):
    """An entry of `env`. One that has `valueFrom` reads as empty."""

    name: str = ""
    value: str = ""


class SecurityContext(_Part):
    """The one field of a container's security context that can defeat a share."""

    privileged: bool | None = None


class ResizePolicy(_Part):
    """What the kubelet does to a container when one of its resources is resized in place."""

    resource_name: str = ""
    restart_policy: str = ""


class Container(_Part):
    """A container of any kind. An init container whose `restart_policy` is Always is a sidecar."""

    name: str = ""
    resources: Resources = msgspec.field(default_factory=Resources)
    env: list[Variable] = []
    restart_policy: str | None = None
    resize_policy: tuple[ResizePolicy, ...] = ()
    security_context: SecurityContext | None = None

    @property
    def privileged(self) -> bool:
        return bool(self.security_context and self.security_context.privileged)

    def asked(self, resource: str) -> Quantity | None:
        """The limit, or else the request."""
        text = self.resources.limits.get(resource, self.resources.requests.get(resource))
        return None if text is None else parse_quantity(text)

    def variable(self, name: str) -> str:
        """The literal value. As in the container, the last entry of a name wins."""
        return next((entry.value for entry in reversed(self.env) if entry.name == name), "")


class Owner(_Part):
    """An entry of `ownerReferences`."""

    name: str = ""
    controller: bool | None = None


class Metadata(_Part):
    """A pod's metadata. Before admission, its name and UID can still be empty."""

    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    owner_references: tuple[Owner, ...] = ()
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class PodClaim(_Part):
    """An entry of `spec.resourceClaims`, which names either a claim or a template for one."""

    name: str = ""
    resource_claim_name: str | None = None
    resource_claim_template_name: str | None = None


class GroupReference(_Part):
    """A pod's `schedulingGroup`, or the `workloadRef` that Kubernetes 1.35 has in its place."""

    pod_group_name: str = ""
    name: str = ""
    pod_group: str = ""
    pod_group_replica_key: str = ""


class AffinityTerm(_Part):
    """The namespaces that a term looks at. A preferred term has them in `pod_affinity_term`."""

    namespaces: tuple[str, ...] = ()
    namespace_selector: dict[str, Any] | None = None
    pod_affinity_term: "AffinityTerm | None" = None


class AffinityTerms(_Part):
    """One of `nodeAffinity`, `podAffinity` and `podAntiAffinity`. Only the first requires no list."""

    required: tuple[AffinityTerm, ...] | AffinityTerm = msgspec.field(
        default=(), name="requiredDuringSchedulingIgnoredDuringExecution"
    )
    preferred: tuple[AffinityTerm, ...] = msgspec.field(
        default=(), name="preferredDuringSchedulingIgnoredDuringExecution"
    )


class Spec(_Part):
    """A pod's spec. `node_name` is empty until the pod is bound."""

    node_name: str = ""
    scheduler_name: str = ""
    priority: int = 0
    priority_class_name: str | None = None
    preemption_policy: str | None = None
    active_deadline_seconds: int | None = None
    affinity: dict[str, AffinityTerms | None] | None = None
    scheduling_group: GroupReference | None = None
    workload_ref: GroupReference | None = None
    init_containers: list[Container] = []
    containers: list[Container] = []
    ephemeral_containers: tuple[Container, ...] = ()
    resource_claims: tuple[PodClaim, ...] = ()
    overhead: dict[str, str | int] = {}
    resources: Resources | None = None


class ContainerStatus(_Part):
    """The kubelet has admitted its `allocated_resources`, and has put its `resources` into effect."""

    name: str = ""
    allocated_resources: dict[str, str | int] = {}
    resources: Resources = msgspec.field(default_factory=Resources)


class Status(_Part):
    """A pod's status. `phase` is empty in a manifest that has not been stored yet."""

    phase: str = ""
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()


class Pod(_Part):
    """A Kubernetes pod. Every field has a default, so a template or a part of a manifest reads too."""

    metadata: Metadata = msgspec.field(default_factory=Metadata)
    spec: Spec = msgspec.field(default_factory=Spec)
    status: Status = msgspec.field(default_factory=Status)

    @property
    def key(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}"

    @property
    def owner(self) -> str:
        """The name of its controller, such as a Job, or else empty."""
        return next((each.name for each in self.metadata.owner_references if each.controller), "")

    @property
    def finished(self) -> bool:
        """A pod that is only being deleted has not finished: its processes still hold their GPUs."""
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def all_containers(self) -> list[Container]:
        return [*self.spec.init_containers, *self.spec.containers]

    @property
    def limited_resources(self) -> set[str]:
        return {name for container in self.all_containers for name in container.resources.limits}

    def stages(self) -> Iterator[tuple[str, ...]]:
        """The names in each set of containers that run at the same time, the lasting one last.

        An init container runs beside the sidecars listed before it. The main containers run beside
        all sidecars.
        """
        sidecars: list[str] = []
        for container in self.spec.init_containers:
            if container.restart_policy == "Always":
                sidecars.append(container.name)
            else:
                yield (*sidecars, container.name)
        yield (*sidecars, *(container.name for container in self.spec.containers))

    def requested(self, resource: str) -> Quantity:
        """How much of a node's `cpu` or `memory` the scheduler sets aside for this pod."""
        overhead = parse_quantity(self.spec.overhead.get(resource, 0))
        if self.spec.resources and resource in self.spec.resources.requests:
            return overhead + parse_quantity(self.spec.resources.requests[resource])
        # The same as the largest sum over `stages`, in one pass: any user can make a pod of thousands.
        lasting: Quantity = 0
        peak: Quantity = 0
        for container in self.spec.init_containers:
            amount = parse_quantity(container.resources.requests.get(resource, 0))
            if container.restart_policy == "Always":
                lasting += amount
            else:
                peak = max(peak, lasting + amount)
        lasting += sum(
            parse_quantity(each.resources.requests.get(resource, 0)) for each in self.spec.containers
        )
        return overhead + max(peak, lasting)


def read_pod(manifest: Mapping[str, Any]) -> Pod:
    try:
        return msgspec.convert(manifest, Pod)
    except msgspec.ValidationError as error:
        raise InputError(f"this is not a pod: {error}") from error


_QUANTITY = re.compile(r"([+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+))([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?")
_LONGEST_QUANTITY = 64
_LARGEST_QUANTITY = Fraction(2**63 - 1)
"""Kubernetes caps larger ones at this."""
_SCALES = {
    **{letter + "i": Fraction(1024**power) for power, letter in enumerate("KMGTPE", 1)},
    **{letter: Fraction(1000) ** power for power, letter in enumerate("num kMGTPE", -3)},
}


@lru_cache(maxsize=4096)
def parse_quantity(text: str | int) -> Quantity:
    """Read a Kubernetes quantity: `500m`, `3k`, `16Gi` or `1e3`."""
    written = str(text).strip()
    if len(written) > _LONGEST_QUANTITY or not (match := _QUANTITY.fullmatch(written)):
        raise InputError(
            f"{written[:_LONGEST_QUANTITY]!r} is not a quantity: write a number such as 3000 or 16Gi"
        )
    number, suffix = Fraction(match[1]), match[2] or " "
    value = number * (_SCALES.get(suffix) or Fraction(10) ** int(suffix[1:]))
    value = max(min(value, _LARGEST_QUANTITY), -_LARGEST_QUANTITY)
    return value.numerator if value.denominator == 1 else value
