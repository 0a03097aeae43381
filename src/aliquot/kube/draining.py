"""Getting pods off a node, for the rolling upgrade and for `aliquot node drain` alike."""

from collections.abc import Iterable

from aliquot.core.claims import claim_uses, read_claim
from aliquot.core.upgrades.eviction import Resident, read_residents
from aliquot.core.upgrades.policy import Eviction
from aliquot.kube.client import Client, Selection
from aliquot.kube.errors import Conflict, KubeError, Unreachable
from aliquot.kube.kinds import PODS, RESOURCE_CLAIMS, Object


async def residents(client: Client, node: str, labels: str = "") -> list[Resident]:
    pods = await client.list(PODS, Selection(labels=labels, fields=f"spec.nodeName={node}"))
    return read_residents(pods, [pod["metadata"]["uid"] for pod in pods if await _claims_gpus(client, pod)])


async def _claims_gpus(client: Client, pod: Object) -> bool:
    for name in {use.claim for use in claim_uses(pod)}:
        claim = await client.find(RESOURCE_CLAIMS, name, pod["metadata"]["namespace"])
        if claim and read_claim(claim).devices:
            return True
    return False


async def evict(client: Client, pods: Iterable[Resident], rules: Eviction) -> list[str]:
    """Asks for each eviction that the rules allow. Gives a sentence for every pod: none has gone yet."""
    blockers = []
    for pod in pods:
        if (obstacle := pod.obstacle(rules)) is None:
            try:
                await client.evict(pod.namespace, pod.name, pod.uid)
                obstacle = "is still ending"
            except Unreachable:
                raise
            except Conflict:
                obstacle = "has just changed"
            except KubeError as error:
                obstacle = f"cannot be evicted: {error}"
        blockers.append(f"{pod} {obstacle}")
    return blockers
