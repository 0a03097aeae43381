import math
import os
from dataclasses import replace
from pathlib import PurePath

import click

from aliquot.api.dialects.command_line import read_request
from aliquot.cli.handover import refuse_missing
from aliquot.cli.starting import describe_run, prepare, removed_on_failure, time_options
from aliquot.core.mps import check_group_name
from aliquot.core.quantities import parse_duration
from aliquot.core.shares import Priority
from aliquot.limiter.grant_files import MOST_GPUS
from aliquot.limiter.launch import Run, book
from aliquot.limiter.nesting import step_outside
from aliquot.limiter.reports import report_start, reporting_refusal
from aliquot.limiter.sleeper import HANDED_ON
from aliquot.limiter.state import StateDirectory


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option(
    "--memory",
    metavar="SIZE",
    help="The GPU memory to book, CUDA contexts included, such as 4Gi or 25%. "
    "Without it, the program may use what nobody has booked.",
)
@click.option(
    "--memory-limit",
    metavar="SIZE",
    help="What the program sees and may allocate, if that is more than --memory. "
    "The part above --memory moves to host memory while other tenants need the room.",
)
@click.option(
    "--compute",
    metavar="PERCENT",
    help="The percent of GPU time to guarantee, from 1 to 100. It is also a cap, unless you give --burst.",
)
@click.option("--burst", is_flag=True, help="Use more than --compute while the GPU is otherwise idle.")
@click.option(
    "--priority",
    type=click.Choice(["high", "normal", "low"], case_sensitive=False),
    default="normal",
    show_default=True,
    help="A higher priority goes first, but every tenant still gets its --compute.",
)
@click.option(
    "--mps",
    is_flag=True,
    help="Join your overlap group, whose kernels run at the same time under NVIDIA's MPS. "
    "A GPU fault in one member can end the others.",
)
@click.option("--overlap", metavar="NAME", help="As --mps, but in a separate group of this name.")
@click.option(
    "--gpus",
    "count",
    metavar="N",
    type=click.IntRange(1, MOST_GPUS),
    help="How many GPUs to book, all or none. Memory and compute apply to each. Linked GPUs are preferred.",
)
@click.option(
    "--gpu",
    "named",
    metavar="INDEX|UUID,...",
    multiple=True,
    help="The GPUs to use or, with a smaller --gpus, to choose from. The start of a UUID will do. "
    "The default is the least busy visible GPU with room.",
)
@click.option(
    "--wait",
    is_flag=True,
    help="Wait in line if there is no room now, instead of exiting with status 75. "
    "The person who holds least goes next.",
)
@click.option(
    "--wait-timeout", metavar="DURATION", help="As --wait, but give up after this long, such as 2h."
)
@time_options
@click.option("--report-fd", type=click.IntRange(3), hidden=True)
@click.option("--name", help="The name that `aliquot ps` and `top` show. The default is the program's name.")
@click.argument("program", metavar="-- CMD...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(
    memory: str | None,
    memory_limit: str | None,
    compute: str | None,
    burst: bool,
    priority: str,
    mps: bool,
    overlap: str | None,
    count: int | None,
    named: tuple[str, ...],
    wait: bool,
    wait_timeout: str | None,
    time_limit: str | None,
    idle_timeout: str | None,
    report_fd: int | None,
    name: str | None,
    program: tuple[str, ...],
) -> None:
    """Run a program on a share of a GPU.

    CMD and all its children form one tenant, which has one budget. They see only its GPUs, each as large
    as the share. If CMD is `docker run ...` or `podman run ...`, the container gets the share.
    """
    step_outside()
    state = StateDirectory()
    with reporting_refusal(report_fd):
        gpus = tuple(gpu for listed in named for gpu in listed.split(","))
        request = read_request(
            memory, compute, burst, Priority(priority), count or len(gpus) or 1, memory_limit
        )
        patience = parse_duration(wait_timeout) if wait_timeout is not None else math.inf if wait else 0
        run = Run(name or PurePath(program[0]).name, request, gpus, mps, command=program, wait=patience)
        if overlap is not None:
            run = replace(run, mps=True, overlap=check_group_name(overlap))
        details = describe_run(program, time_limit, idle_timeout, run.mps)
        # Only on joining the line: a program that is being reinstalled must not cost a waiter its place.
        if patience and HANDED_ON not in os.environ:
            refuse_missing(program[0])
        allocation = book(run, state)
        with removed_on_failure(state, allocation.tenant):
            start = prepare(allocation, state, details)
    report_start(report_fd, allocation.tenant)
    with removed_on_failure(state, allocation.tenant):
        start()
