"""Each topic is a module whose ``COMMANDS`` are functions. Their arguments become options."""

import argparse
import os
import sys
import warnings
from importlib import import_module

from threadpoolctl import threadpool_limits

TOPICS = {
    "accuracy": "error against known sources, and held-out correlation on real data",
    "evidence": "false findings, power and the choice of K",
    "results": "variance explained, sparse weights, intervals and scikit-learn's checks",
    "answers": "outcomes, imputation and blinks on real data, beside their peers",
    "isa": "Independent Subspace Analysis",
    "speed": "steps, fits and predictions beside their peers",
    "recordings": "time lags and the removal of components, beside meegkit and MNE",
    "reading": "reading and writing files",
    "training": "trained models, several processes and resuming",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("--threads", type=int, help="By default they are left alone.")
    topics = parser.add_subparsers(dest="topic", required=True)
    for name, summary in TOPICS.items():
        topics.add_parser(name, help=summary, add_help=False)
    given, rest = parser.parse_known_args()
    if given.threads:
        # The first is for libraries that are yet to load, here or in a worker.
        os.environ["OMP_NUM_THREADS"] = str(given.threads)
        threadpool_limits(given.threads)
    sys.stdout.reconfigure(line_buffering=True)

    # Workers read the filters from the environment.
    os.environ["PYTHONWARNINGS"] = "ignore::UserWarning"
    warnings.simplefilter("ignore", UserWarning)

    from jsonargparse import auto_cli

    commands = import_module(f"benchmarks.{given.topic}").COMMANDS
    auto_cli(commands, args=rest, prog=f"{parser.prog} {given.topic}")


if __name__ == "__main__":
    main()
