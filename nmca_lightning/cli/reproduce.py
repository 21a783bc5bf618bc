"""``nmca reproduce TABLE``."""

import argparse
import sys
from pathlib import Path

from nmca_lightning._reproduce.plan import Schedule
from nmca_lightning._reproduce.render import composite_curves, markdown
from nmca_lightning._reproduce.runner import run_plan
from nmca_lightning._reproduce.store import Store
from nmca_lightning._reproduce.tables import TABLES
from nmca_lightning.errors import InputError
from nmca_lightning.outputs.atomic import atomic_write

_QUICK_STEPS = 100
_NUMERALS = ["i", "ii", "iii", "iv", "v", "vi", "vii"]


def _table_name(text: str) -> str:
    """Table II may be given as 2, II or table2, and Figure 5 as fig5."""
    name = "".join(filter(str.isalnum, text.lower())).removeprefix("table")
    if name in _NUMERALS:
        return str(_NUMERALS.index(name) + 1)
    return "figure5" if name == "fig5" else name


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nmca reproduce",
        description="Print one of the paper's tables. Run it again to go on after an interruption.",
        epilog="tables:\n" + "\n".join(f"  {key:9}{table.title}" for key, table in TABLES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("table", type=_table_name, choices=TABLES, metavar="TABLE", help="see below")
    add("--quick", action="store_true", help=f"a rough look: one seed and {_QUICK_STEPS} steps")
    add("--seeds", type=int, help="how many; by default the paper's 10, or 5 on real data")
    add("--trained_seeds", type=int, help="how many for trained models; by default the same")
    add("--steps", type=int, help="of every trained model, in place of its own stopping rule")
    add("--methods", nargs="+", default=[], metavar="NAME", help="only these, such as paper cca")
    add("--columns", nargs="+", type=int, default=[], metavar="N", help="only these, from 1")
    add("--finished", action="store_true", help="fit nothing, and show what earlier runs finished")
    add("--out", type=Path, default="reproduced", help="where fits' scores are kept (%(default)s)")
    add("--data", type=Path, help="Table VI: the folder of the Multi-modal Face Dataset")
    add(
        "--split_by",
        choices=["trial", "sample"],
        help="Table VI: trial by default; sample is the paper's split, which leaks",
    )
    return parser


def _plan(args: argparse.Namespace) -> Schedule:
    table, data = TABLES[args.table], {}
    if table.task == "faces":
        root = args.data or Path("data/mmfaces")
        data = {"root": str(root.expanduser().resolve()), "split_by": args.split_by or "trial"}
    elif args.data or args.split_by:
        raise InputError("--data and --split_by belong to Table VI")
    seeds = args.seeds if args.seeds is not None else 1 if args.quick else table.seeds
    trained_seeds = seeds if args.trained_seeds is None else args.trained_seeds
    steps = _QUICK_STEPS if args.quick and args.steps is None else args.steps
    return Schedule(table, seeds, trained_seeds, steps, args.methods, args.columns, data)


def run() -> None:
    args = _parser().parse_args(sys.argv[2:])
    plan = _plan(args)
    store = Store(args.out / "trials")
    try:
        if not args.finished:
            run_plan(plan, store, progress=True)
    except KeyboardInterrupt:
        print(f"Stopped. {args.out} has the finished fits; run again to go on", file=sys.stderr)
        sys.exit(130)
    print(markdown(plan, store))
    if args.table == "figure5":
        name = f"figure5-{plan.steps}-steps.png" if plan.steps else "figure5.png"
        with atomic_write(args.out, [name], overwrite=True) as drafts:
            composite_curves(plan, store).savefig(drafts / name, dpi=90)
        print(f"Wrote {args.out / name}", file=sys.stderr)
