"""`aliquot resize`"""

import asyncio
from collections.abc import Mapping

import click

from aliquot.api.dialects.command_line import parse_memory
from aliquot.cli.clusters import cluster_options
from aliquot.cli.terminal import echo, echo_json
from aliquot.core.errors import AliquotError, InputError
from aliquot.core.quantities import parse_compute
from aliquot.core.resizing import Change, describe_share
from aliquot.core.shares import Priority, Share


@click.command("resize")
@click.argument("target", metavar="ID|pod/NAME")
@click.option("--memory", metavar="SIZE", help="The GPU memory to book, such as 8Gi.")
@click.option("--memory-limit", metavar="SIZE", help="The most that a tenant which can swap may allocate.")
@click.option("--compute", metavar="PERCENT", help="The percent of GPU time to guarantee, from 1 to 100.")
@click.option(
    "--priority", type=click.Choice(["high", "normal", "low"], case_sensitive=False), help="Its new priority."
)
@click.option("--container", "-c", help="The pod's container, if several have a share.")
@click.option("--namespace", "-n", help="The pod's namespace, if it is not the current one.")
@cluster_options
def command(
    target: str,
    memory: str | None,
    memory_limit: str | None,
    compute: str | None,
    priority: str | None,
    container: str | None,
    namespace: str | None,
    kubeconfig: str | None,
    context: str | None,
    as_json: bool,
) -> None:
    """Change the share of a running tenant or pod.

    ID is one that `aliquot ps` shows, its start, or a name. The new values apply to each of its GPUs, and
    what you leave out stays as it is. If the change is refused, the share stays as it was.
    """
    change = Change(
        _size(memory),
        _size(memory_limit),
        None if compute is None else parse_compute(compute),
        Priority(priority) if priority else None,
    )
    if change == Change():
        raise InputError("say what to change, with --memory, --memory-limit, --compute or --priority")
    kind, slash, name = target.partition("/")
    is_pod = bool(slash and name) and kind.lower() in ("pod", "pods", "po")
    if not is_pod and (container or namespace or kubeconfig or context):
        raise InputError(f"to resize a pod, write pod/{target.rpartition('/')[2]}")
    try:
        if is_pod:
            shares = asyncio.run(_resize_pod(name, namespace, container, change, kubeconfig, context))
        else:
            target, shares = _resize_tenant(target, change)
    except AliquotError as error:
        first, *rest = error.lines
        error.args = (f"cannot resize {target}: {first}", *rest)
        raise
    if as_json:
        echo_json({"id": target, "shares": shares})
    else:
        each = f" on each of {len(shares)} GPUs" * (len(shares) > 1)
        echo(f"{target} now has {describe_share(next(iter(shares.values())))}{each}.")


def _size(text: str | None) -> int | None:
    if text is None:
        return None
    if not (size := parse_memory(text).memory):
        raise InputError(f"{text!r} is a part of a card, and a resize takes a size: write one such as 8Gi")
    return size


def _resize_tenant(text: str, change: Change) -> tuple[str, Mapping[str, Share]]:
    # Each kind of target loads only its own modules, which is most of the time that a resize takes.
    from aliquot.limiter import local_resizing, stopping
    from aliquot.limiter.nesting import step_outside
    from aliquot.limiter.state import StateDirectory
    from aliquot.limiter.survey import open_driver

    step_outside()
    state = StateDirectory()
    with open_driver() as nvml:
        tenants = {each.allocation.tenant: each for each in state.tenants_on(gpu.uuid for gpu in nvml.gpus())}
        chosen = stopping.choose(
            text, [(key, each.allocation.name, each.owner) for key, each in tenants.items()]
        )
        return chosen, local_resizing.resize(nvml, state, tenants[chosen], change).shares


async def _resize_pod(
    name: str,
    namespace: str | None,
    container: str | None,
    change: Change,
    kubeconfig: str | None,
    context: str | None,
) -> Mapping[str, Share]:
    from aliquot.api.pods import read_pod
    from aliquot.kube.client import Client
    from aliquot.kube.kinds import PODS
    from aliquot.scheduler.resize_client import PodResize

    async with Client(kubeconfig=kubeconfig, context=context) as client:
        within = namespace or client.namespace or "default"
        if (manifest := await client.find(PODS, name, within)) is None:
            raise InputError(f"there is no such pod in the namespace {within!r}: name another with -n")
        return await PodResize(client, read_pod(manifest), container, change).run()
