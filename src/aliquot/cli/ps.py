"""`aliquot ps`"""

import shutil
import sys

import click

from aliquot.cli.terminal import echo, echo_json
from aliquot.limiter import rules
from aliquot.limiter.nesting import step_outside
from aliquot.limiter.state import StateDirectory
from aliquot.limiter.survey import open_driver
from aliquot.monitor.lister import take_listing
from aliquot.monitor.tables import listing_lines


@click.command("ps")
@click.option("--json", "as_json", is_flag=True, help="Print the list as JSON, with every PID.")
def command(as_json: bool) -> None:
    """List who holds what on this machine, who waits, and what is left.

    TIME is the GPU time that a tenant has had, and IDLE the time since it last put work on a GPU.
    """
    step_outside()
    with open_driver() as nvml:
        listing = take_listing(nvml, StateDirectory())
    try:
        rules.load()
    except rules.UnusableRulesError as error:
        echo(f"warning: no job can start, because {error}", err=True)
    if as_json:
        echo_json(listing)
        return
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    for line in listing_lines(listing, width, sys.stdout.encoding):
        echo(line)
