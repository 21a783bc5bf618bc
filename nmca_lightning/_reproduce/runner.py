"""Runs the trials that a plan still lacks."""

from tqdm import tqdm

from nmca_lightning._reproduce.plan import Schedule
from nmca_lightning._reproduce.store import Store
from nmca_lightning._reproduce.trials import run_trial
from nmca_lightning.progress import Progress


def run_plan(plan: Schedule, store: Store, progress: bool = False) -> None:
    """Seed by seed, so that an interrupted run can already fill a table with fewer seeds."""
    jobs = {
        store.path(trial): (trial, f"{name}, {column.label}, seed {trial.seed}")
        for name in plan.rows
        for column, cell in zip(plan.table.columns, plan.cells(name), strict=True)
        for trial in cell
    }
    waiting = [job for job in jobs.values() if store.get(job[0]) is None]
    done = len(jobs) - len(waiting)
    bar = tqdm(total=len(jobs), initial=done, unit="fit", disable=not progress)
    with bar, Progress(shown=False):
        for trial, label in sorted(waiting, key=lambda job: job[0].seed):
            bar.set_postfix_str(label)
            store.put(trial, run_trial(trial))
            bar.update()
