"""`aliquot status`."""

import asyncio

import click

from aliquot.api.gpunode import Offer
from aliquot.cli.clusters import cluster_options
from aliquot.cli.terminal import Styled, echo, echo_json
from aliquot.explain.snapshot import read_cluster
from aliquot.explain.status import GPUOverview, NodeOverview, Overview, overview
from aliquot.kube.client import Client

_WAITING_LISTED = 10


@click.command("status")
@cluster_options
def command(kubeconfig: str | None, context: str | None, as_json: bool) -> None:
    """Show the cluster's GPUs, who holds them and what is free."""

    async def read() -> Overview:
        async with Client(kubeconfig=kubeconfig, context=context) as client:
            return overview(await read_cluster(client))

    cluster = asyncio.run(read())
    if as_json:
        echo_json(cluster)
        return
    for node in cluster.nodes:
        _print_node(node)
    gpus = [gpu for node in cluster.nodes for gpu in node.gpus if gpu.mig_index is None]
    total = f"{len(gpus)} GPU(s) on {len(cluster.nodes)} node(s)."
    if share := cluster.largest_share:
        total += f" Largest share that fits: {share.memory_mib} MiB and {share.cores} cores."
    elif any(gpu.offer in (Offer.FRACTIONAL, Offer.DRA) for gpu in gpus):
        total += " No card has room for another share."
    echo(total)
    for note in cluster.notes:
        echo(Styled(note, "red"))
    if cluster.waiting:
        echo(Styled(f"{len(cluster.waiting)} pod(s) wait. For the reason, run aliquot why POD:", "yellow"))
        for pod in cluster.waiting[:_WAITING_LISTED]:
            echo(f"  {pod}")
        if len(cluster.waiting) > _WAITING_LISTED:
            echo(f"  and {len(cluster.waiting) - _WAITING_LISTED} more")


def _print_node(node: NodeOverview) -> None:
    state = Styled("ready", "green") if node.ready else Styled(f"not ready: {node.summary}", "red")
    facts = ["cordoned"] if node.cordoned else []
    facts += [
        f"{max(each.offered - each.taken, 0)} of {each.offered} {each.resource} free"
        for each in node.resources
    ]
    echo(Styled(node.name, bold=True), "  ", state, *(f", {fact}" for fact in facts))
    for gpu in node.gpus:
        _print_gpu(gpu)
    for each in node.resources:
        for pod, count in each.pods.items():
            echo(f"  {count} x {each.resource}  {pod}")
    for note in node.notes:
        echo(Styled(f"  note: {note}", "yellow"))
    echo()


def _print_gpu(gpu: GPUOverview) -> None:
    facts = [
        f"{gpu.memory_mib} MiB" if gpu.memory_mib else "",
        "in MIG mode" if gpu.mig_enabled else gpu.offer,
    ]
    if gpu.offer in (Offer.TIME_SLICING, Offer.MPS):
        facts[-1] += f" x{gpu.replicas}"
    if gpu.granted_mib is not None and not gpu.problem:
        facts.append(f"free: {gpu.room.memory_mib} MiB, {gpu.room.cores} cores" if gpu.room else "full")
    number = gpu.index if gpu.mig_index is None else f"{gpu.index}:{gpu.mig_index}"
    echo(f"  GPU {number}  {gpu.model}  {'  '.join(filter(None, facts))}")
    if gpu.problem:
        echo(
            Styled(f"    {'' if gpu.healthy else 'not healthy, and '}takes no new pod: {gpu.problem}", "red")
        )
    for tenant in (*gpu.tenants, *gpu.nominated):
        cores = f"{tenant.cores:3} cores" if tenant.cores else " " * 9
        state = " (terminating)" if tenant.terminating else ""
        if tenant in gpu.nominated:
            state = " (kept for it while it preempts)"
        part = f"claim {tenant.claim.partition('/')[2]}" if tenant.claim else tenant.container
        limit = f", with a limit of {tenant.memory_limit_mib} MiB" if tenant.memory_limit_mib else ""
        echo(f"    {tenant.memory_mib:6} MiB {cores}  {tenant.pod} [{part}]{limit}{state}")
    if gpu.headroom_mib:
        groups = " and overlap groups" * (gpu.offer == Offer.DRA)
        echo(f"    {gpu.headroom_mib:6} MiB {'':9}  kept for memory limits{groups}")
    if gpu.ungranted_mib:
        echo(Styled(f"    {gpu.ungranted_mib:6} MiB {'':9}  used outside any grant", "yellow"))
