"""The user's side of resizing a pod: asking, and waiting for the outcome. api/resizes.py has the steps."""

import asyncio
import secrets
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from aliquot.api.memory_limits import grown
from aliquot.api.pods import Pod, ResizePolicy, read_pod
from aliquot.api.requests import Defaults
from aliquot.api.resizes import REQUEST_ANNOTATION, VERSION, ResizeRequest, open_request, read_outcome
from aliquot.core.errors import AliquotError, InputError
from aliquot.core.quantities import format_memory
from aliquot.core.resizing import Change
from aliquot.core.shares import Share
from aliquot.kube.client import Client
from aliquot.kube.errors import KubeError, NotFound
from aliquot.kube.kinds import PODS, Object
from aliquot.scheduler.info import read_pod_info
from aliquot.scheduler.resizing import host_memory_lacking, wanted_shares

_PATIENCE_SECONDS = 30
_POLL_SECONDS = 0.05


def _kubelets_objection(pod: Object) -> str:
    """Why it will not give the pod what its spec now asks for, or nothing."""
    generation = pod["metadata"].get("generation", 0)
    for condition in pod["status"].get("conditions", ()):
        if (
            condition["type"] == "PodResizePending"
            and condition.get("observedGeneration", generation) >= generation
        ):
            return str(condition.get("message") or condition.get("reason"))
    return ""


class PodResize:
    """One request, made with the user's own rights."""

    def __init__(self, client: Client, pod: Pod, container: str | None, change: Change) -> None:
        info = read_pod_info(pod, Defaults())
        if container is None and len(info.shares) > 1:
            raise InputError(f"several containers have a share: name one of {', '.join(info.shares)} with -c")
        self._client, self._pod, self._change = client, pod, change
        self._container = container or next(iter(info.shares), "")
        self._wanted = wanted_shares(pod, info, self._container, change)
        self._objection = ""

    async def run(self) -> dict[str, Share]:
        """Returns the new shares by UUID once they hold."""
        if open_request(self._pod):
            raise AliquotError(
                "an earlier resize has not ended: see whether `aliquot status` names a problem"
            )
        lacking = host_memory_lacking(self._pod, self._container, self._wanted.values())
        if lacking:
            await self._add_host_memory(lacking)
        try:
            request = await self._ask(lacking)
        except AliquotError:
            await self._take_back(lacking)
            raise
        if not await self._until(lambda pod: open_request(pod) != request):
            raise AliquotError(
                f"the controller or the agent has not answered in {_PATIENCE_SECONDS} s, and the request "
                "stands: see whether `aliquot status` names a problem"
            )
        outcome = read_outcome(self._pod)
        if outcome is None or outcome.id != request.id:
            raise AliquotError("someone else has resized it meanwhile: see `aliquot why`, and try again")
        if outcome.refusal:
            await self._take_back(lacking)
            raise AliquotError(outcome.refusal)
        return self._wanted

    async def _ask(self, lacking: int) -> ResizeRequest:
        def has_memory(pod: Pod) -> bool:
            return not host_memory_lacking(pod, self._container, self._wanted.values())

        await self._until(lambda pod: has_memory(pod) or bool(self._objection))
        if not has_memory(self._pod):
            raise AliquotError(
                f"its node has not given it the {format_memory(lacking)} more that swapping takes "
                f"({self._objection or 'the kubelet has not answered'}): lower --memory-limit, or book more"
            )
        metadata = self._pod.metadata
        request = ResizeRequest(VERSION, secrets.token_hex(4), metadata.uid, self._container, self._change)
        notes = {REQUEST_ANNOTATION: msgspec.json.encode(request).decode()}
        patch = {"metadata": {"uid": metadata.uid, "annotations": notes}}
        self._pod = read_pod(await self._client.patch(PODS, metadata.name, patch, metadata.namespace))
        return request

    async def _add_host_memory(self, extra: int) -> None:
        """Kubernetes' own resize, which goes through its quotas and the kubelet's admission."""
        pod = self._pod
        container = next(each for each in pod.all_containers if each.name == self._container)
        if ResizePolicy("memory", "RestartContainer") in container.resize_policy:
            raise InputError(
                f"swapping takes {format_memory(extra)} more host memory, and its resizePolicy would restart "
                "the container for that: recreate the pod at the new size"
            )
        resources = grown(msgspec.to_builtins(container.resources), extra)
        key = "containers" if container in pod.spec.containers else "initContainers"
        patch = {"spec": {key: [{"name": container.name, "resources": resources}]}}
        try:
            self._pod = read_pod(
                await self._client.patch(
                    PODS, pod.metadata.name, patch, pod.metadata.namespace, "resize", "strategic-merge"
                )
            )
        except NotFound as error:
            raise AliquotError(
                f"swapping takes {format_memory(extra)} more host memory, and giving that to a running "
                "container needs Kubernetes 1.33: recreate the pod"
            ) from error
        except KubeError as error:
            fix = ": have an admin bind the role aliquot-resize to you" * ('"pods/resize"' in str(error))
            raise AliquotError(
                f"swapping takes {format_memory(extra)} more host memory, but {error}{fix}"
            ) from error

    async def _take_back(self, added: int) -> None:
        if added:
            with suppress(AliquotError):  # the first error is the one to tell
                await self._add_host_memory(-added)

    async def _until(self, condition: Callable[[Pod], bool]) -> bool:
        deadline, metadata = time.monotonic() + _PATIENCE_SECONDS, self._pod.metadata
        while not condition(self._pod):
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(_POLL_SECONDS)
            manifest = await self._client.get(PODS, metadata.name, metadata.namespace)
            self._pod, self._objection = read_pod(manifest), _kubelets_objection(manifest)
            if self._pod.finished or self._pod.metadata.uid != metadata.uid:
                raise AliquotError("the pod has ended")
        return True
