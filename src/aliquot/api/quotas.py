"""A ResourceQuota's bounds on GPU memory and time."""

import math
import re
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import NamedTuple

import msgspec

from aliquot.api.dialects.hami import CORES, MEMORY, SHARE_RESOURCES
from aliquot.api.dialects.hami_spelling import resource_meant
from aliquot.api.pods import Pod, parse_quantity
from aliquot.api.requests import GPUS
from aliquot.core.errors import InputError
from aliquot.core.quantities import MIB
from aliquot.core.shares import Amount, Priority, Share
from aliquot.documents import Document, Meaning

MEMORY_KEY = f"limits.{MEMORY}"
CORES_KEY = f"limits.{CORES}"
# A quota adds up many cards, so a million MiB is an ordinary one. This is 95 TiB, or 95 MiB in bytes.
_BYTES_FROM = 100_000_000


class Traits(NamedTuple):
    """What a quota's scopes ask about a pod."""

    priority_class: str = ""
    has_deadline: bool = False
    best_effort: bool = False
    cross_namespace_affinity: bool = False


class Scope(msgspec.Struct, frozen=True, rename="camel"):
    """An expression of a quota's `scopeSelector`. An entry of `scopes` is one with `Exists`."""

    scope_name: str
    operator: str = "Exists"
    values: tuple[str, ...] = ()

    def covers(self, pod: Traits) -> bool:
        if self.scope_name == "PriorityClass":
            if self.operator in ("In", "NotIn"):
                return (pod.priority_class in self.values) is (self.operator == "In")
            return bool(pod.priority_class) is (self.operator == "Exists")
        return {
            "Terminating": pod.has_deadline,
            "NotTerminating": not pod.has_deadline,
            "BestEffort": pod.best_effort,
            "NotBestEffort": not pod.best_effort,
            "CrossNamespacePodAffinity": pod.cross_namespace_affinity,
        }.get(self.scope_name, False)

    def __str__(self) -> str:
        condition = f" {self.operator} {', '.join(self.values)}" if self.operator != "Exists" else ""
        return f"{self.scope_name}{condition}".strip()


class Quota(NamedTuple):
    """One ResourceQuota's bounds. A pod counts if every scope covers it, and a claim if there is none."""

    hard: Amount
    scopes: tuple[Scope, ...] = ()

    def covers(self, pod: Traits) -> bool:
        return all(scope.covers(pod) for scope in self.scopes)


class _Selector(msgspec.Struct, rename="camel"):
    match_expressions: tuple[Scope, ...] | None = None


class Scoping(msgspec.Struct, rename="camel"):
    """The two fields of a ResourceQuota's spec that narrow it to some pods."""

    scopes: tuple[str, ...] | None = None
    scope_selector: _Selector | None = None

    @property
    def all(self) -> tuple[Scope, ...]:
        expressions = self.scope_selector.match_expressions if self.scope_selector else None
        return (*map(Scope, self.scopes or ()), *(expressions or ()))


class _Spec(Scoping):
    hard: object = None


def traits_of(pod: Pod) -> Traits:
    spec, elsewhere = pod.spec, False
    for kind, terms in (spec.affinity or {}).items():
        if terms and kind != "nodeAffinity":
            for entry in (*(terms.required if isinstance(terms.required, tuple) else ()), *terms.preferred):
                term = entry.pod_affinity_term or entry
                elsewhere |= bool(term.namespaces) or term.namespace_selector is not None
    # The API server has copied limits to absent requests by the time that we see a pod.
    best_effort = True
    for resources in (*[each.resources for each in pod.all_containers], spec.resources):
        if best_effort and resources:
            requests = resources.requests
            best_effort = not (
                parse_quantity(requests.get("cpu", 0)) or parse_quantity(requests.get("memory", 0))
            )
    has_deadline = spec.active_deadline_seconds is not None
    return Traits(spec.priority_class_name or "", has_deadline, best_effort, elsewhere)


def charge_of(share: Share) -> Amount:
    """The most that it can take at will.

    That is its memory limit and, for a high priority without a cap, all time that others have not booked.
    """
    uncapped = share.burst or not share.compute
    compute = 100 if uncapped and share.priority is Priority.HIGH else share.compute
    return Amount(share.most_memory, compute)


def peak_over(stages: Iterable[Iterable[str]], by_container: Mapping[str, Amount]) -> Amount:
    """The most that a pod's containers count as at one time."""
    peak = Amount()
    for stage in stages:
        peak = peak.peak(sum((by_container[name] for name in stage if name in by_container), Amount()))
    return peak


def quota_mib(text: str | int) -> int:
    """`24Gi` and `24G` are sizes in bytes. `24000` and `1M`, as Kubernetes stores a million, are MiB."""
    value = parse_quantity(text)
    return math.ceil(Fraction(value, MIB)) if _is_in_bytes(text) else int(value)


def _is_in_bytes(text: str | int) -> bool:
    return str(text).strip().endswith("i") or parse_quantity(text) >= _BYTES_FROM


def explain(document: Document) -> Meaning:
    at = ("spec", "hard")
    if document.node(*at) is None:
        raise document.error(at, "this is missing: put the limits under it")
    summary, details = [], {}
    scopes = " and ".join(map(str, document.decode(_Spec, ("spec",)).all))
    who = f"pods in the scope {scopes}" if scopes else "pods and claims"
    for key, text in document.decode(dict[str, str], at).items():
        try:
            if (amount := _read(key, text)) is None:
                continue
        except InputError as error:
            raise document.error((*at, key), str(error)) from None
        details[key] = amount
        what = "MiB of GPU memory" if key.endswith(MEMORY) else "GPU cores"
        if key in (MEMORY_KEY, CORES_KEY):
            summary.append(f"The namespace's {who} may hold {amount} {what} in all.")
        else:
            summary.append(f"Kubernetes holds the namespace's pods to {amount} of {key}.")
    return Meaning(summary or ["It bounds neither GPU memory nor GPU time."], details)


def _read(key: str, text: str) -> int | None:
    """None for a key that is not about shares."""
    prefix, name = re.split(r"(?i)(?<=^limits\.)|(?<=^limit\.)|(?<=^requests\.)|(?<=^request\.)|$", key)[:2]
    prefix, name = (prefix, name) if name else ("", prefix)
    resource = name if name in (GPUS, *SHARE_RESOURCES) else resource_meant(name)
    if resource is None:
        return None
    if resource == GPUS:
        if key != f"requests.{GPUS}":
            raise InputError(f"nothing reads this key: to bound the number of GPUs, write requests.{GPUS}")
    elif key not in (MEMORY_KEY, CORES_KEY, f"requests.{resource}"):
        meant = f"limits.{resource}" if resource in (MEMORY, CORES) else f"{MEMORY_KEY} or {CORES_KEY}"
        raise InputError(f"nothing reads this key: write {meant}")
    example = "MiB, such as 24000, or a size such as 24Gi" if key == MEMORY_KEY else "a whole number"
    if resource == CORES:
        example += ", where 100 is one GPU's time"
    try:
        value = parse_quantity(text)
    except InputError:
        raise InputError(f"{text[:64]!r} is not a quantity: write {example}") from None
    if key == f"requests.{MEMORY}" and _is_in_bytes(text):
        raise InputError(f"Kubernetes would read this as {value} MiB: write {MEMORY_KEY}, or give MiB")
    if value < 0 or (value.denominator != 1 and not (key == MEMORY_KEY and _is_in_bytes(text))):
        raise InputError(f"it cannot be {text}: write {example}")
    return quota_mib(text) if key == MEMORY_KEY else int(value)
