"""Finding the other products in a cluster, and reading their settings back from what they run."""

import posixpath
from collections.abc import AsyncIterator
from typing import Any

from aliquot.api.dialects.nvidia_runtime import missing_request
from aliquot.api.policy import oldest, read_policy
from aliquot.documents import Document
from aliquot.kube import kinds
from aliquot.kube.client import NOT_ENDED, Client, Selection, list_if_installed
from aliquot.kube.kinds import CLUSTER_POLICIES, CONFIG_MAPS, Kind, Object, key_of
from aliquot.kube.ownership import is_foreign_now
from aliquot.maintenance.rollout import first_names
from aliquot.migration.inputs import Form, Inputs

_COMPONENT = "app.kubernetes.io/component"
_HAMI_FLAGS = {
    "--mig-strategy": "migStrategy",
    "--disable-core-limit": "disablecorelimit",
    "--device-split-count": "deviceSplitCount",
    "--device-memory-scaling": "deviceMemoryScaling",
    "--device-cores-scaling": "deviceCoreScaling",
}
_PLUGIN_VARIABLES = {
    "MIG_STRATEGY": "migStrategy",
    "NVIDIA_DRIVER_ROOT": "nvidiaDriverRoot",
    "GDS_ENABLED": "gdsEnabled",
    "MOFED_ENABLED": "mofedEnabled",
}


async def read_cluster(client: Client) -> Inputs:
    inputs = Inputs()
    theirs = {await _operator(client, inputs)}
    for daemon_set in await client.list(kinds.DAEMON_SETS):
        metadata, pod = daemon_set["metadata"], daemon_set["spec"]["template"]["spec"]
        if any(owner["kind"] == CLUSTER_POLICIES.name for owner in metadata.get("ownerReferences", ())):
            continue
        if metadata.get("labels", {}).get(_COMPONENT) == "hami-device-plugin":
            form, values = Form.HAMI, await _hami_values(client, daemon_set)
        elif any(map(_is_plugin, pod["containers"])):
            form, values = Form.PLUGIN, _plugin_values(pod)
        else:
            continue
        theirs.add(metadata["namespace"])
        if form in inputs.forms:
            inputs.remarks.append(
                f"DaemonSet {key_of(daemon_set)} is a second of its kind: add its config yourself."
            )
        else:
            inputs.forms[form] = Document.of(values, f"DaemonSet {key_of(daemon_set)}")
            await _add_config_maps(client, inputs, metadata["namespace"], *_config_maps(pod))
    if users := [name async for name in _runtime_users(client, theirs - {"default"})]:
        inputs.remarks.append(
            f"{first_names(users)} count on NVIDIA's runtime and ask for no GPU, so they will get none: "
            "add nvidia.com/gpu to their limits."
        )
    return inputs


def _document(kind: Kind, obj: Object) -> Document:
    """The items of a list have no kind, and their metadata can be large."""
    whole = {
        **obj,
        "apiVersion": kind.api_version,
        "kind": kind.name,
        "metadata": {"name": obj["metadata"]["name"]},
    }
    return Document.of(whole, f"{kind.name} {key_of(obj)}")


async def _operator(client: Client, inputs: Inputs) -> str:
    """Returns its namespace, if it is there."""
    if not await is_foreign_now(client, CLUSTER_POLICIES.crd_name):
        return ""
    found = {obj["metadata"]["name"]: obj for obj in await list_if_installed(client, CLUSTER_POLICIES)}
    policy = oldest(map(read_policy, found.values()))
    if policy is None:
        return ""
    inputs.policy = _document(CLUSTER_POLICIES, found[policy.name])
    namespace: str = found[policy.name].get("status", {}).get("namespace") or "gpu-operator"
    await _add_config_maps(
        client, inputs, namespace, policy.config_map, policy.value("migManager.config.name", "")
    )
    for kind in (kinds.NVIDIA_DRIVERS, kinds.NODE_FEATURE_RULES):
        inputs.add(_document(kind, obj) for obj in await list_if_installed(client, kind))
    return namespace


async def _add_config_maps(client: Client, inputs: Inputs, namespace: str, *names: str) -> None:
    for name in filter(None, names):
        if name not in inputs.config_maps and (found := await client.find(CONFIG_MAPS, name, namespace)):
            inputs.add([_document(CONFIG_MAPS, found)])


def _config_maps(pod: Object) -> list[str]:
    return [volume["configMap"]["name"] for volume in pod.get("volumes", ()) if "configMap" in volume]


def _words(*containers: Object) -> list[str]:
    return [word for each in containers for word in (*each.get("command", ()), *each.get("args", ()))]


def _flags(pod: Object) -> dict[str, str]:
    words = _words(*pod["containers"])
    pairs = (
        (word.partition("="), following) for word, following in zip(words, [*words[1:], ""], strict=False)
    )
    return {name: value if equals else following for (name, equals, value), following in pairs}


def _is_plugin(container: Object) -> bool:
    """Its image has feature discovery, the config manager and the MPS daemon too."""
    image = container["image"]
    is_nvidias = "nvidia" in image and "k8s-device-plugin" in image
    return is_nvidias and posixpath.basename(container.get("command", [""])[0]) in (
        "",
        "nvidia-device-plugin",
    )


def _plugin_values(pod: Object) -> dict[str, Any]:
    variables = {
        each["name"]: each.get("value", "") for one in pod["containers"] for each in one.get("env", ())
    }
    # Each variable has a flag of the same name, which comes first.
    variables |= {
        flag[2:].upper().replace("-", "_"): text for flag, text in _flags(pod).items() if flag[:2] == "--"
    }
    config: dict[str, Any] = {"name": next(iter(_config_maps(pod)), "")}
    if "CONFIG_FILE_SRCDIR" in variables:
        config["default"] = variables.get("DEFAULT_CONFIG")
        config["fallbackStrategies"] = variables.get("FALLBACK_STRATEGIES", "").split(",")
    given = {name: variables.get(variable) for variable, name in _PLUGIN_VARIABLES.items()}
    values = {name: text for name, text in given.items() if text != "false"}
    checks = [{"name": name} for name in variables if name.startswith("DP_")]
    return {"config": config, "nodeSelector": pod.get("nodeSelector"), "env": checks, **values}


async def _hami_values(client: Client, daemon_set: Object) -> dict[str, Any]:
    namespace, pod = daemon_set["metadata"]["namespace"], daemon_set["spec"]["template"]["spec"]
    plugin: dict[str, Any] = {name: _flags(pod).get(flag) for flag, name in _HAMI_FLAGS.items()}
    policies = {}
    for scheduler in await client.list(
        kinds.DEPLOYMENTS, Selection(namespace, f"{_COMPONENT}=hami-scheduler")
    ):
        flags = _flags(scheduler["spec"]["template"]["spec"])
        policies = {
            f"{each}SchedulerPolicy": flags.get(f"--{each}-scheduler-policy") for each in ("node", "gpu")
        }
    plugin["nvidiaNodeSelector"] = pod.get("nodeSelector", {})
    return {"devicePlugin": plugin, "scheduler": {"defaultSchedulerPolicy": policies}}


async def _runtime_users(client: Client, theirs: set[str]) -> AsyncIterator[str]:
    """The products' own pods are like that too, so their namespaces are left out."""
    async for page in client.pages(kinds.PODS, Selection(fields=NOT_ENDED)):
        for pod in page["items"]:
            if pod["metadata"]["namespace"] not in theirs and missing_request(pod):
                yield key_of(pod)
