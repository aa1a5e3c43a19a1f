"""The `unlearn` command."""

import atexit
import gc
import os
import sys

import typer

from orchestration.cli import audit, models, store, sweeps
from unlearn_core.errors import InputError, escape_message

app = typer.Typer(
    help="Finds the best way for a classifier to forget, within a compute budget.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

app.add_typer(sweeps.app)
app.add_typer(models.app)
app.add_typer(audit.app)
app.add_typer(store.app, name="store")


def _discard_stderr() -> None:
    """Suppresses Triton's report of leaked objects, which are only those that `gc.freeze` retained."""
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def main() -> None:
    """Runs the command line.

    It exits with 0 when done, 1 if work failed or is missing, 2 for bad input, and 130 if interrupted.
    """
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    # Imports create many long-lived objects. Scanning them for cycles takes a second, and more at exit.
    gc.set_threshold(50_000)
    atexit.register(_discard_stderr)  # registered first, so it runs after the libraries' handlers
    try:
        app(prog_name="unlearn")
    except InputError as error:
        print(escape_message(f"error: [{error.code}] {error}"), file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        print(escape_message(f"error: {error}"), file=sys.stderr)
        sys.exit(1)
    finally:
        gc.freeze()
