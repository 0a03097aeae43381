"""Calls to the API server. Objects travel as plain JSON."""

import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal, Self

import httpx2
import msgspec
from lightkube import ConfigError

from aliquot.core.errors import InputError
from aliquot.documents.json_text import decode_any_depth
from aliquot.kube.connection import connect
from aliquot.kube.errors import KubeError, NotFound, Unreachable, refusal
from aliquot.kube.kinds import PODS, Kind, Object
from aliquot.kube.kubeconfig import find_target

Objects = list[Object]
PatchStyle = Literal["merge", "strategic-merge", "json"]

CALL_SECONDS = 30
PAGE_SIZE = 500
_METADATA_ONLY = "application/json;as=PartialObjectMetadata{};g=meta.k8s.io;v=v1"


class Selection(msgspec.Struct, frozen=True):
    """Which objects a list or a watch covers. The default is all of them, in every namespace."""

    namespace: str = ""
    labels: str = ""
    fields: str = ""
    metadata_only: bool = False

    def query(self) -> dict[str, str]:
        selectors = {"labelSelector": self.labels, "fieldSelector": self.fields}
        return {name: value for name, value in selectors.items() if value}


EVERYTHING = Selection()
NOT_ENDED = "status.phase!=Succeeded,status.phase!=Failed"
"""A selector of pods' fields."""


class Client:
    """A connection to the API server. Use it with `async with`. Every failed call raises a `KubeError`."""

    def __init__(
        self, manager: str = "aliquot", kubeconfig: str | None = None, context: str | None = None
    ) -> None:
        """`manager` is the name under which the server records the fields that we set."""
        try:
            target = find_target(kubeconfig, context)
            self._http = connect(target, CALL_SECONDS)
        # lightkube lets a malformed file raise whatever its parsing runs into.
        except Exception as error:
            raise InputError(
                f"no cluster to talk to ({error}): set KUBECONFIG to the file that kubectl uses"
            ) from error
        self._http.headers["User-Agent"] = manager
        self._manager = manager
        self.server = target.config.cluster.server
        self.namespace = target.config.namespace
        """A pod's own namespace, or that of the kubeconfig's context."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    @contextmanager
    def _as_unreachable(self) -> Iterator[None]:
        try:
            yield
        except (httpx2.HTTPError, ssl.SSLError, ConfigError, msgspec.DecodeError) as error:
            cause = str(error) or type(error).__name__
            raise Unreachable(f"no answer from the API server at {self.server}: {cause}") from error

    async def call(
        self,
        method: str,
        path: str,
        body: object = None,
        query: dict[str, str] | None = None,
        headers: dict[str, str] | None = None,
    ) -> Object:
        """Makes a raw call, for what the other methods do not cover."""
        content = None if body is None else msgspec.json.encode(body)
        headers = {"Content-Type": "application/json", **(headers or {})}
        with self._as_unreachable():
            response = await self._http.request(method, path, content=content, params=query, headers=headers)
            if response.is_error:
                raise _error_in(response)
            answer: Object = decode_any_depth(response.content)
        return answer

    async def get(self, kind: Kind, name: str, namespace: str = "") -> Object:
        return await self.call("GET", kind.path(name, namespace))

    async def find(self, kind: Kind, name: str, namespace: str = "") -> Object | None:
        try:
            return await self.get(kind, name, namespace)
        except NotFound:
            return None

    async def pages(self, kind: Kind, selection: Selection = EVERYTHING) -> AsyncIterator[Object]:
        """One consistent list, a page at a time, so that a large one is never in memory whole."""
        query = {**selection.query(), "limit": str(PAGE_SIZE)}
        headers = {"Accept": _METADATA_ONLY.format("List")} if selection.metadata_only else None
        while True:
            page = await self.call("GET", kind.path(namespace=selection.namespace), None, query, headers)
            page["items"] = page["items"] or []
            yield page
            if not (position := page["metadata"].get("continue")):
                return
            query["continue"] = position

    async def list(self, kind: Kind, selection: Selection = EVERYTHING) -> Objects:
        return [item async for page in self.pages(kind, selection) for item in page["items"]]

    async def watch(
        self, kind: Kind, selection: Selection, version: str, seconds: int
    ) -> AsyncIterator[tuple[str, Object]]:
        """Changes after `version`, bookmarks included, until the server ends the watch after `seconds`."""
        query = {"watch": "true", "allowWatchBookmarks": "true", "resourceVersion": version}
        query |= {"timeoutSeconds": str(seconds), **selection.query()}
        headers = {"Accept": _METADATA_ONLY.format("")} if selection.metadata_only else None
        # A connection that died silently would otherwise block the watch for ever.
        timeout = httpx2.Timeout(CALL_SECONDS, read=seconds + CALL_SECONDS)
        path = kind.path(namespace=selection.namespace)
        with self._as_unreachable():
            async with self._http.stream(
                "GET", path, params=query, headers=headers, timeout=timeout
            ) as reply:
                if reply.is_error:
                    await reply.aread()
                    raise _error_in(reply)
                unfinished = b""
                async for chunk in reply.aiter_bytes():
                    *lines, unfinished = (unfinished + chunk).split(b"\n")
                    for line in lines:
                        event = decode_any_depth(line)
                        if event["type"] == "ERROR":
                            raise refusal(
                                event["object"].get("code", 500), event["object"].get("message", "")
                            )
                        yield event["type"], event["object"]

    async def create(self, kind: Kind, obj: Object) -> Object:
        path = kind.path(namespace=obj["metadata"].get("namespace", ""))
        return await self.call("POST", path, _typed(kind, obj), {"fieldManager": self._manager})

    async def replace(self, kind: Kind, obj: Object, subresource: str = "") -> Object:
        """Raises `Conflict` if the object has changed since its `resourceVersion`."""
        path = _path_of(kind, obj, subresource)
        return await self.call("PUT", path, _typed(kind, obj), {"fieldManager": self._manager})

    async def apply(self, kind: Kind, obj: Object, subresource: str = "", manager: str = "") -> Object:
        """Server-side apply: afterwards `manager` has set exactly these fields, and others' are untouched."""
        query = {"fieldManager": manager or self._manager, "force": "true"}
        headers = {"Content-Type": "application/apply-patch+yaml"}
        return await self.call("PATCH", _path_of(kind, obj, subresource), _typed(kind, obj), query, headers)

    async def patch(
        self,
        kind: Kind,
        name: str,
        patch: object,
        namespace: str = "",
        subresource: str = "",
        style: PatchStyle = "merge",
    ) -> Object:
        """In a merge patch `None` removes a field, and `metadata.resourceVersion` makes it conditional."""
        headers = {"Content-Type": f"application/{style}-patch+json"}
        path = kind.path(name, namespace, subresource)
        return await self.call("PATCH", path, patch, {"fieldManager": self._manager}, headers)

    async def delete(self, kind: Kind, name: str, namespace: str = "", uid: str = "") -> None:
        """Succeeds if the object is gone already. If it has another `uid`, this raises `Conflict`."""
        options: Object = {"propagationPolicy": "Background", **_only(uid)}
        try:
            await self.call("DELETE", kind.path(name, namespace), options)
        except NotFound:
            return

    async def bind(self, namespace: str, name: str, uid: str, node: str, annotations: dict[str, str]) -> None:
        """Assigns a pod to a node. The annotations land on the pod in the same write."""
        metadata = {"name": name, "namespace": namespace, "uid": uid, "annotations": annotations}
        target = {"apiVersion": "v1", "kind": "Node", "name": node}
        binding = {"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": target}
        await self.call("POST", PODS.path(name, namespace, "binding"), binding)

    async def evict(self, namespace: str, name: str, uid: str = "") -> None:
        """Raises `TooManyRequests` while a disruption budget forbids it. Succeeds if the pod is gone."""
        metadata = {"name": name, "namespace": namespace}
        body = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": metadata,
            "deleteOptions": _only(uid),
        }
        try:
            await self.call("POST", PODS.path(name, namespace, "eviction"), body)
        except NotFound:
            return


async def list_if_installed(client: Client, kind: Kind, selection: Selection = EVERYTHING) -> Objects:
    """Like `Client.list`, but a kind that the cluster does not have has no objects."""
    try:
        return await client.list(kind, selection)
    except NotFound:
        return []


async def write_status(client: Client, kind: Kind, name: str, status: msgspec.Struct) -> None:
    """Sets every field of a cluster-wide object's status that `status` models, unless the object is gone."""
    # Empty fields are left out of the JSON, and a merge patch removes only what it sets to null.
    fields = dict.fromkeys(status.__struct_encode_fields__) | msgspec.to_builtins(status)
    with suppress(NotFound):
        await client.patch(kind, name, {"status": fields}, subresource="status")


def _only(uid: str) -> Object:
    return {"preconditions": {"uid": uid}} if uid else {}


def _typed(kind: Kind, obj: Object) -> Object:
    return {"apiVersion": kind.api_version, "kind": kind.name, **obj}


def _path_of(kind: Kind, obj: Object, subresource: str) -> str:
    return kind.path(obj["metadata"]["name"], obj["metadata"].get("namespace", ""), subresource)


def _error_in(response: httpx2.Response) -> KubeError:
    try:
        status: Any = msgspec.json.decode(response.content)
        message = status["message"]
        # An eviction's refusal names the disruption budget only here.
        if response.status_code == 429 and (causes := status.get("details", {}).get("causes")):
            message = " ".join([message, *(cause.get("message", "") for cause in causes)])
    except (msgspec.DecodeError, KeyError, TypeError):
        message = f"{response.request.url.path}: {response.text.strip()[:200] or response.reason_phrase}"
    return refusal(response.status_code, message)
