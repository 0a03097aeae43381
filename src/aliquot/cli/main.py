"""The `aliquot` command."""

import gc
import importlib
import sys

import click
from click.exceptions import NoArgsIsHelpError

from aliquot import __version__
from aliquot.cli.terminal import echo, prepare
from aliquot.core.errors import AliquotError
from aliquot.core.printable import printable

# Each name is a module of this package that has a `command`.
SECTIONS = {
    "Commands for users of one machine": (
        "run",
        "share",
        "ps",
        "top",
        "stop",
        "resize",
        "usage",
        "demo",
        "sim",
    ),
    "Commands for users of a cluster": ("status", "why", "check"),
    "Commands for administrators": (
        "setup",
        "doctor",
        "metrics",
        "labels",
        "host",
        "node",
        "replay",
        "migrate",
        "uninstall",
    ),
    "Services that the chart starts": ("agent", "controller", "mps", "operator"),
}
COMMANDS = tuple(name for names in SECTIONS.values() for name in names)


class LazyGroup(click.Group):
    """Imports a command only when it is used, so that `run` does not load gRPC or the Kubernetes client."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        # Modules last as long as the process. Searching them for garbage takes a fifth of a short command.
        gc.disable()
        command: click.Command = importlib.import_module(f"aliquot.cli.{cmd_name}").command
        gc.freeze()
        gc.enable()
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in SECTIONS.items():
            rows = [
                (name.ljust(max(map(len, COMMANDS))), command.get_short_help_str(limit=200))
                for name in names
                if (command := self.get_command(ctx, name))
            ]
            with formatter.section(title):
                formatter.write_dl(rows)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except NoArgsIsHelpError:
            raise
        except click.ClickException as error:
            # Click quotes some of what was typed as it is.
            vars(error)["message"] = printable(error.message)
            raise


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="aliquot")
def aliquot() -> None:
    """Share NVIDIA GPUs, on one machine or across a Kubernetes cluster."""


def main() -> None:
    prepare()
    try:
        aliquot(prog_name="aliquot")
    except AliquotError as error:
        for number, line in enumerate(error.lines):
            echo("" if number else "aliquot: ", line, err=True)
        sys.exit(error.exit_status)
