"""The `dlakit` command. Each subcommand is the function `command` in the module of its name."""

import importlib
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from dlakit.base.failures import run_command

COMMANDS = (
    "demo",
    "compile",
    "run",
    "eval",
    "compare",
    "check",
    "inspect",
    "export",
    "trace",
    "trtexec",
    "caffe",
    "devices",
    "cluster",
    "compress",
)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    run_command(_dispatch, arguments)


def _dispatch(arguments: list[str]) -> None:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    app.callback()(_root)
    # Only the command that was asked for is imported, which keeps the start quick.
    first = arguments[0] if arguments else ""
    for name in (first,) if first in COMMANDS else () if first == "--version" else COMMANDS:
        module = importlib.import_module(f"dlakit.cli.{name}")
        app.command(name, context_settings=getattr(module, "CONTEXT", None))(module.command)
    typer.main.get_command(app).main(arguments, prog_name="dlakit")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"dlakit {version('dlakit')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
    debug: Annotated[
        bool, typer.Option("--debug", help="Show the traceback of an error. It may stand anywhere.")
    ] = False,
) -> None:
    """Compile a trained CNN for an edge accelerator, and simulate it bit for bit."""
