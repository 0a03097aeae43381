"""Whether a kind that we share with another operator is ours to act on."""

import asyncio
from collections.abc import Callable

from aliquot.kube.client import Client, Selection
from aliquot.kube.informer import Informer
from aliquot.kube.kinds import CLUSTER_POLICIES, CRDS, NODE_CONFIG_ITEMS, NODE_FEATURE_RULES, Kind, Object

OWNED_LABEL = "aliquot.dev/owned"
"""`true` on what we made outside Helm's books, and so may change and must remove."""

USUAL_OWNERS = {
    CLUSTER_POLICIES: "the GPU Operator",
    NODE_FEATURE_RULES: "Node Feature Discovery",
    NODE_CONFIG_ITEMS: "Shturval",
}


def is_ours(obj: Object) -> bool:
    return bool((obj["metadata"].get("labels") or {}).get(OWNED_LABEL) == "true")


class Ownership:
    """A kind is foreign while its CRD exists without our label. Then its objects are not ours to touch."""

    def __init__(self, client: Client, *kinds: Kind) -> None:
        self._crds = {
            kind: Informer(
                client, CRDS, is_ours, Selection(fields=f"metadata.name={kind.crd_name}", metadata_only=True)
            )
            for kind in kinds
        }

    def is_foreign(self, kind: Kind) -> bool:
        return self._crds[kind].items.get(kind.crd_name) is False

    def notes(self) -> list[str]:
        """A sentence for status about each foreign kind."""
        return [
            f"{kind.name} belongs to another operator, such as {USUAL_OWNERS[kind]}, and is left to it"
            for kind in self._crds
            if self.is_foreign(kind)
        ]

    def on_change(self, listener: Callable[[], object]) -> None:
        for informer in self._crds.values():
            informer.on_change(lambda *_: listener())

    async def wait_synced(self) -> None:
        for informer in self._crds.values():
            await informer.synced.wait()

    async def run(self) -> None:
        await asyncio.gather(*(informer.run() for informer in self._crds.values()))
