"""The entry point and the list of commands. Each command parses its arguments, calls the library and prints."""

import gc
import sys
from collections.abc import Sequence
from copy import copy
from typing import Annotated

import typer

from hitherto.cli import console, interrupts
from hitherto.cli.commands import (
    audit,
    backtest,
    build,
    docs,
    explain,
    init,
    ls,
    plan,
    prune,
    query,
    serving,
    snapshot,
    suggest,
    trained_models,
    warmup,
)
from hitherto.errors import HithertoError

app = typer.Typer(
    help="A feature store whose training sets see only what was known at each cutoff.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _group in (
    init,
    build,
    plan,
    ls,
    query,
    snapshot,
    suggest,
    backtest,
    trained_models,
    serving,
    audit,
    explain,
    docs,
    prune,
    warmup,
):
    app.add_typer(_group.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"hitherto {version('hitherto')}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def _select_commands(arguments: Sequence[str]) -> typer.Typer:
    """Returns `app` with only the group of the command in `arguments`, if any, since Typer inspects every command."""
    for group in app.registered_groups:
        commands = group.typer_instance.registered_commands if group.typer_instance else []
        if arguments and any(command.name == arguments[0] for command in commands):
            selected = copy(app)
            selected.registered_groups = [group]
            return selected
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command line, by default the process's. Exits 0 on success, 1 on a failure and 2 on a usage error."""
    if arguments is None:
        # The command owns the process. Collecting garbage in the imported libraries would only cost time.
        gc.freeze()
        gc.set_threshold(50_000)
        interrupts.start_watchdog()
    console.configure_streams()
    try:
        _select_commands(sys.argv[1:] if arguments is None else arguments)(arguments, prog_name="hitherto")
    except (HithertoError, OSError) as error:  # OSError: stdout may be a file on a full disk
        console.print_error(str(error))
        sys.exit(1)
