"""Kills `nmca fit` at random moments, resumes it, and compares it with an unbroken run.

Usage: python benchmarks/kills.py [--kills 20] [--seed 0]
"""

import argparse
import multiprocessing
import os
import random
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from nmca_lightning.cli.main import main
from nmca_lightning.models.checkpoints import KEY, read_checkpoint

DATA = "--data Synthetic --data.n_samples 300 --data.noise 0.05 --data.batch_size 64"
MODELS = [
    "--model NMCA --model.random_start true --model.procrustes_every 30 --trainer.max_steps 650",
    "--model NMCA --model.hidden [16] --model.dropout 0.1 --patience 2",
    "--model DCCAE --model.hidden [16] --model.dropout 0.1 --trainer.max_steps 450",
    "--model NMCA --model.encoder channelwise --trainer.max_epochs 3 "
    "--trainer.accumulate_grad_batches 3",
]
# Forking spares each run the imports, so that kills fall in the work.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["nmca_lightning.cli.trainer"])


def fit(arguments):
    sys.argv = ["nmca", "fit", *arguments]
    sys.stdout = sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
    main()


def last_checkpoint(folder):
    return max(folder.glob("lightning_logs/*/checkpoints/last.ckpt"), default=None)


def run(model, folder, kill_after=None):
    """Start or resume the run in ``folder``; return the seconds that its checkpoints span."""
    resume = [f"--ckpt_path={path}"] if (path := last_checkpoint(folder)) else []
    arguments = [*model.split(), *DATA.split(), f"--trainer.default_root_dir={folder}", *resume]
    process = PROCESSES.Process(target=fit, args=(arguments,))
    process.start()
    while process.is_alive() and not last_checkpoint(folder):
        time.sleep(0.01)
    start = time.time()
    process.join(kill_after)
    if process.is_alive():
        process.kill()
        process.join()
    elif process.exitcode:
        sys.exit(f"nmca fit {' '.join(arguments)} failed")
    return last_checkpoint(folder).stat().st_mtime - start


def outcome(folder):
    """The step count, both sets of weights, the optimiser's moments and U."""
    checkpoint = read_checkpoint(last_checkpoint(folder))
    return {
        "step": checkpoint["global_step"],
        "best": checkpoint["state_dict"],
        "live": checkpoint[KEY]["training"]["weights"],
        "optimiser": checkpoint["optimizer_states"][0]["state"],
        "U": checkpoint["callbacks"].get("ProcrustesUpdate", {}),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    with TemporaryDirectory() as scratch:
        unbroken = [Path(scratch, f"unbroken{index}") for index in range(len(MODELS))]
        seconds = [run(model, folder) for model, folder in zip(MODELS, unbroken, strict=True)]
        for kill in range(args.kills):
            index, folder = kill % len(MODELS), Path(scratch, f"killed{kill}")
            run(MODELS[index], folder, rng.uniform(0, 1) * seconds[index])
            saved = outcome(folder)["step"]
            run(MODELS[index], folder)
            expected = outcome(unbroken[index])
            torch.testing.assert_close(outcome(folder), expected, rtol=0, atol=0)
            print(f"run {index}: resumed from step {saved} of {expected['step']}, identical")
