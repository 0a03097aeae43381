"""One plan from all that was found."""

from typing import Any

import yaml

from aliquot.api.driver_pools import read_pool
from aliquot.core.errors import InputError
from aliquot.documents import Document, DocumentError, Meaning
from aliquot.kube.kinds import NVIDIA_DRIVERS
from aliquot.migration.hami import from_hami
from aliquot.migration.inputs import Form, Inputs
from aliquot.migration.nvidia import from_operator, from_plugin
from aliquot.migration.plan import Plan

_HAMI = {Form.HAMI, Form.HAMI_NODES, Form.HAMI_DEVICES}
_POLICY_OF_POOLS = {"kind": "ClusterPolicy", "spec": {"driver": {"useNvidiaDriverCRD": True}}}


def convert(inputs: Inputs, namespace: str) -> Plan:
    """Raises InputError if there is nothing to convert, or for a setting that makes no sense."""
    plan = Plan(namespace)
    has_hami = bool(_HAMI & inputs.forms.keys())
    if inputs.policy and Form.OPERATOR in inputs.forms:
        raise inputs.policy.error(
            (), "the operator's values say the same as its policy: give only one of them"
        )
    operator = inputs.policy or inputs.forms.get(Form.OPERATOR)
    if not operator and any(document.kind == NVIDIA_DRIVERS.name for document in inputs.objects):
        operator = Document.of(_POLICY_OF_POOLS, "the policy")
    if operator:
        from_operator(plan, inputs, operator, beside_a_plugin=has_hami or Form.PLUGIN in inputs.forms)
    if plugin := inputs.forms.get(Form.PLUGIN):
        from_plugin(plan, inputs, plugin)
    if has_hami:
        from_hami(plan, inputs, beside_nvidia=bool(plan.products))
    if not plan.products:
        nothing = (
            "found nothing of the GPU Operator, NVIDIA's device plugin or HAMi: "
            "give their Helm values or a ClusterPolicy, or choose the cluster with --context"
        )
        raise InputError(". ".join([nothing, *inputs.remarks]).removesuffix("."))
    if {"name", "map"} <= plan.values.get("config", {}).keys():
        raise InputError(
            f"the chart takes all configs from one place: give ConfigMap {plan.values['config']['name']} too"
        )
    for document in inputs.objects:
        _keep(plan, document)
    plan.lost += inputs.remarks
    return plan


def _keep(plan: Plan, document: Document) -> None:
    """Without what the API server and Helm have added, it can be applied again."""
    if not document.name:
        raise document.error(("metadata",), "'name' is missing: add it")
    given = document.value
    obj: dict[str, Any] = {key: given.get(key) for key in ("apiVersion", "kind")}
    obj |= {"metadata": {"name": document.name}, "spec": document.decode(dict[str, Any], ("spec",))}
    plan.objects.append(obj)
    if document.kind == NVIDIA_DRIVERS.name:
        if document.node("spec", "version"):
            obj["spec"]["version"] = document.decode(str, ("spec", "version"))
        pool = read_pool(obj)
        plan.lost += [f"NVIDIADriver {pool.error}."] if pool.error else []
        idle = [path for path in pool.ignored if _is_set(obj["spec"], path)]
        plan.lost += [f"NVIDIADriver {pool.name}: {', '.join(idle)} will have no effect."] if idle else []


def _is_set(value: Any, path: str) -> bool:
    for name in path.split("."):
        value = value.get(name) if isinstance(value, dict) else value
    return bool(value) and not path.startswith(("manager.", "startupProbe."))


class _Dumper(yaml.SafeDumper):
    """Writes a config as the lines that it is."""

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)

    def ignore_aliases(self, data: object) -> bool:
        return True


def as_yaml(*documents: object) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1000)


def explain(document: Document) -> Meaning:
    """For `aliquot check`."""
    inputs = Inputs()
    inputs.add([document])
    try:
        plan = convert(inputs, "aliquot")
    except InputError as error:
        if isinstance(error, DocumentError) and error.source == document.source:
            raise
        # A file inside the values has a name and lines of its own.
        raise document.error((), str(error)) from None
    for line in plan.lost:
        document.warn((), f"after a migration: {line.removesuffix('.')}")
    summary = f"These are settings of {plan.products[0]}, which Aliquot does not read as they are."
    return Meaning(
        [summary, "`aliquot migrate FILE` turns them into values for Aliquot's chart."], plan.values
    )
