"""Writing a node's GPUNode."""

import msgspec

from aliquot.core.gpunode import GPUNodeStatus
from aliquot.kube.client import Client
from aliquot.kube.errors import NotFound
from aliquot.kube.kinds import GPU_NODES, NODES


async def publish_status(client: Client, node: str, node_uid: str, status: GPUNodeStatus) -> None:
    """Creates the object if need be. The node owns it, so the two go together."""
    report = {"metadata": {"name": node}, "status": msgspec.to_builtins(status)}
    try:
        await client.apply(GPU_NODES, report, subresource="status")
    except NotFound:
        owners = [NODES.reference(node, uid=node_uid)]
        await client.apply(GPU_NODES, {"metadata": {"name": node, "ownerReferences": owners}})
        await client.apply(GPU_NODES, report, subresource="status")
