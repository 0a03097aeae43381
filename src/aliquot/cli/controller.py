"""`aliquot controller`."""

import socket

import click

from aliquot.cli.service import run_service
from aliquot.controller.main import run_controller


@click.command("controller")
@click.option("--namespace", envvar="POD_NAMESPACE", help="The release's namespace. Default: our own.")
@click.option("--identity", envvar="POD_NAME", help="A name that no other replica has. Default: the host's.")
@click.option("--port", type=click.IntRange(1, 65535), default=8080, show_default=True, help="For probes.")
def command(namespace: str | None, identity: str | None, port: int) -> None:
    """Run the cluster's controller. The chart starts it."""
    run_service(run_controller(namespace, identity or socket.gethostname(), port))
