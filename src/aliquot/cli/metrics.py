"""`aliquot metrics`"""

import click

from aliquot.cli.watching import agent_option, interval_option, json_option, print_json
from aliquot.monitor.metrics import node_metrics
from aliquot.monitor.sources import snapshots


@click.command("metrics")
@interval_option
@agent_option
@json_option
def command(interval: float, agent: str | None, as_json: bool) -> None:
    """Print this machine's metrics once, as Prometheus text."""
    snapshot = next(snapshots(agent, interval))
    if as_json:
        print_json(snapshot)
    else:
        click.echo(node_metrics(snapshot), nl=False)
