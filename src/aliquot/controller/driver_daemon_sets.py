"""Keeps a driver DaemonSet for each system whose nodes need one."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass

import msgspec

from aliquot.controller.context import Context
from aliquot.core.upgrades.driver_container import DIGEST_ANNOTATION, NAME, System, pod_template
from aliquot.core.upgrades.policy import DriverPolicy
from aliquot.core.upgrades.record import POOL_LABEL
from aliquot.kube.client import Selection
from aliquot.kube.errors import Conflict, Forbidden, Invalid
from aliquot.kube.informer import Informer
from aliquot.kube.kinds import DAEMON_SETS, Kind, Object
from aliquot.kube.ownership import OWNED_LABEL

_IMAGE_STREAMS = Kind("image.openshift.io/v1", "ImageStream", "imagestreams", namespaced=True)


@dataclass(frozen=True)
class _Existing:
    name: str
    pool: str
    digest: str


def _read(obj: Object) -> _Existing:
    annotations = obj["spec"]["template"]["metadata"].get("annotations", {})
    pool = obj["metadata"].get("labels", {}).get(POOL_LABEL, "")
    return _Existing(obj["metadata"]["name"], pool, annotations.get(DIGEST_ANNOTATION, ""))


class DriverDaemonSets:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.informer = Informer(context.client, DAEMON_SETS, _read, Selection(context.namespace))
        self.problems: list[str] = []
        self._toolkit_images: dict[str, str] = {}

    async def keep(
        self, driver: DriverPolicy, wanted: set[System], in_use: Collection[str]
    ) -> dict[str, str]:
        """Gives the template's digest for each pool whose DaemonSet is as it should be."""
        client, namespace = self._context.client, self._context.namespace
        # The chart's mirror and pull secrets hold unless the policy names its own.
        driver = msgspec.structs.replace(
            driver,
            repository=driver.repository or os.environ.get("ALIQUOT_DRIVER_REPOSITORY", ""),
            image_pull_secrets=driver.image_pull_secrets
            or (*os.environ.get("ALIQUOT_PULL_SECRETS", "").split(),),
        )
        digests, problems = {}, []
        for system in sorted(wanted, key=lambda system: system.pool):
            toolkit = await self._toolkit_image(system.coreos_version) if system.coreos_version else ""
            if system.coreos_version and not toolkit:
                problems.append(
                    f"the image stream openshift/driver-toolkit has no tag {system.coreos_version}"
                )
                continue
            template = pod_template(driver, system, toolkit)
            try:
                await self._write(system.pool, template)
                digests[system.pool] = template["metadata"]["annotations"][DIGEST_ANNOTATION]
            except (Invalid, Forbidden) as error:
                problems.append(f"the driver's DaemonSet was refused: {error}")
        self.problems = problems
        for each in list(self.informer.items.values()):
            if each.pool and each.pool not in {*in_use, *(system.pool for system in wanted)}:
                await client.delete(DAEMON_SETS, each.name, namespace)
        return digests

    async def _write(self, pool: str, template: Object) -> None:
        client, namespace = self._context.client, self._context.namespace
        digest = template["metadata"]["annotations"][DIGEST_ANNOTATION]
        if any((each.pool, each.digest) == (pool, digest) for each in self.informer.items.values()):
            return
        # Straight from the server, because a stale view could give one name to two pools.
        existing = [_read(obj) for obj in await client.list(DAEMON_SETS, Selection(namespace))]
        taken = {each.name for each in existing}
        free = (
            name for name in (NAME, f"{NAME}-{re.sub('[^a-z0-9]+', '-', pool.lower())}") if name not in taken
        )
        name = next((each.name for each in existing if each.pool == pool), None) or next(free, None)
        if name is None:
            raise Conflict(f"the DaemonSet {NAME} exists for {pool}, and is not ours")
        labels = {**template["metadata"]["labels"], OWNED_LABEL: "true"}
        spec = {
            "selector": {"matchLabels": {"app": NAME, POOL_LABEL: pool}},
            # A pod is replaced only by the rolling upgrade, once its node is drained.
            "updateStrategy": {"type": "OnDelete"},
            "template": template,
        }
        await client.apply(
            DAEMON_SETS, {"metadata": {"name": name, "namespace": namespace, "labels": labels}, "spec": spec}
        )

    async def _toolkit_image(self, coreos_version: str) -> str:
        if coreos_version not in self._toolkit_images:
            stream = await self._context.client.find(_IMAGE_STREAMS, "driver-toolkit", "openshift") or {}
            tags = stream.get("spec", {}).get("tags", ())
            self._toolkit_images = {tag["name"]: tag["from"]["name"] for tag in tags if tag.get("from")}
        return self._toolkit_images.get(coreos_version, "")
