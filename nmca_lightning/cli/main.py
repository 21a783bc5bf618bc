"""Picks the subcommand. Only that one's imports are paid for."""

import argparse
import gc
import io
import sys
import threading
from importlib import import_module

from nmca_lightning import __version__
from nmca_lightning.errors import InputError, explaining_memory
from nmca_lightning.progress import Progress

# Each subcommand's module in this package, and its line in the help.
COMMANDS = {
    "analyze": ("analyze", "from files to a report: nmca analyze a.csv b.csv --out results"),
    "fit": ("trainer", "train or solve a model: nmca fit --model NMCA --data Digits"),
    "validate": ("trainer", "score a checkpoint on the validation rows"),
    "test": ("trainer", "score a checkpoint on the test rows"),
    "predict": ("trainer", "write a checkpoint's components for all rows"),
    "reproduce": ("reproduce", "regenerate one of the paper's tables"),
    "encoders": ("encoders", "list the encoders that can be given by name"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="nmca", description="Find what several views share.")
    parser.add_argument("--version", action="version", version=f"nmca-lightning {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(sys.argv[1:2]).command
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A console that lacks a character of a name or a title must not end the run.
        sys.stdout.reconfigure(errors="backslashreplace")
    # TensorBoard writes from a thread, and raises that thread's failure in this one too.
    report = threading.excepthook
    threading.excepthook = lambda hit: None if isinstance(hit.exc_value, OSError) else report(hit)
    try:
        with Progress("Starting"):
            module = import_module(f"nmca_lightning.cli.{COMMANDS[command][0]}")
        # One sweep of the objects that the imports made takes a third of a second.
        gc.freeze()
        with explaining_memory():
            module.run()
    except (KeyboardInterrupt, SystemExit) as stop:
        # A Trainer answers Ctrl-C by exiting with status 1.
        is_trainers = stop.args == (1,) and isinstance(stop.__context__, KeyboardInterrupt)
        if isinstance(stop, SystemExit) and not is_trainers:
            raise
        print("nmca: stopped", file=sys.stderr)
        sys.exit(130)
    except (OSError, MemoryError) as error:
        sys.exit(f"nmca: {error}")
    except ValueError as error:
        # jsonargparse wraps what a constructor raises.
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, InputError):
            cause = cause.__cause__
        if cause is None:
            raise
        sys.exit(f"nmca: {cause}")
    finally:
        threading.excepthook = report
        # Extension modules report frozen objects as leaks when Python ends.
        gc.unfreeze()
