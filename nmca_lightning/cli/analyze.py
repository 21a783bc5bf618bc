"""``nmca analyze``."""

import json
import shlex
import sys
from argparse import ArgumentError
from inspect import signature
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal

from jsonargparse import ArgumentParser, Namespace
from lightning import Trainer

from nmca_lightning._estimator import SharedComponents
from nmca_lightning._notices import noting
from nmca_lightning._readers.meeg import is_recording
from nmca_lightning._readers.source import Source
from nmca_lightning.cli.inputs import check_not_inputs
from nmca_lightning.datamodules import FileViews, MNEViews, MultiviewDataModule
from nmca_lightning.errors import InputError
from nmca_lightning.isa.estimator import ISA
from nmca_lightning.models.catalog import model_class
from nmca_lightning.outputs.atomic import check_free
from nmca_lightning.progress import Progress
from nmca_lightning.report import FILES, Analysis, write_results
from nmca_lightning.report.folder import annotated_names

# Each class whose arguments become options, with its title in the help and those left out.
_SPLIT = set(signature(MultiviewDataModule).parameters)
_OFFERED: dict[type, tuple[str, set[str]]] = {
    SharedComponents: (
        "The fit",
        {"model", "cv", "isa", "assess", "progress", "predictor", "columns"},
    ),
    ISA: (
        "Independent groups; either implies --isa",
        {"n_components", "refine", "random_state", "progress"},
    ),
    FileViews: ("Tables and arrays", {"paths", *_SPLIT}),
    MNEViews: ("MEG and EEG recordings", {"source", *_SPLIT}),
}


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="nmca analyze",
        usage="%(prog)s A B [C ...] --out DIR [options]",
        description=f"Find what the views share, and write {', '.join(FILES)}.",
        exit_on_error=False,
    )
    add = parser.add_argument
    add("paths", nargs="*", help="Each is file, file:variable or file:columns; one may hold all.")
    add("--out", required=True, metavar="DIR", help="The folder for the results.")
    add("--overwrite", action="store_true", help="Replace earlier results there.")
    add("--model", default="spline", help="A model's name, or the path of a class of your own.")
    add("--cv", type=Literal["independent", "time"] | int | None, help="States the rows' design.")
    add("--outcome", metavar="FILE:COLUMN", help="Classes or numbers to predict from the views.")
    add("--isa", action="store_true", help="Unmix the components into independent groups.")
    for kind, (title, left_out) in _OFFERED.items():
        parser.add_argument_group(title).add_class_arguments(kind, as_group=False, skip={*left_out})
    summary = "A DataModule in place of files, such as Digits or Synthetic."
    add("--data", type=MultiviewDataModule | None, help=summary)
    parser.set_defaults(n_components="auto", random_state=0)
    return parser


def _parse(parser: ArgumentParser, arguments: list[str]) -> Namespace:
    try:
        return parser.parse_args(arguments)
    except ArgumentError as error:
        raise InputError(" ".join(str(error).split())[:300]) from error


def _options(config: Namespace, kind: type) -> dict[str, Any]:
    names = [name for name in signature(kind).parameters if name not in _OFFERED[kind][1]]
    return {name: config[name] for name in names}


def _changed(config: Namespace, kind: type) -> list[str]:
    defaults = signature(kind).parameters
    return [name for name, v in _options(config, kind).items() if v != defaults[name].default]


def _reader(config: Namespace) -> type | None:
    """The class that reads the paths. An option of another is refused, not ignored."""
    if bool(config.paths) == (config.data is not None):
        raise InputError("Give the files to analyze or --data, as in: nmca analyze a.csv b.csv")
    kind = None
    if config.paths:
        kind = MNEViews if any(is_recording(Source.parse(p)) for p in config.paths) else FileViews
    for other in (FileViews, MNEViews):
        if other is not kind and (names := _changed(config, other)):
            given = "--data" if kind is None else config.paths[0]
            raise InputError(f"--{names[0]} does not apply to {given}")
    return kind


def _model(name: str) -> Any:
    try:
        return resolve_name(name) if "." in name else name
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot find the model {name}: {error}") from error


def _estimator(config: Namespace) -> SharedComponents:
    """Its free-form options are checked here, as a wrong one would fail deep inside the fit."""
    if not isinstance(config.random_state, int) or not 0 <= config.random_state < 2**32:
        raise InputError(f"--random_state must be a whole number from 0, not {config.random_state}")
    model = _model(config.model)
    # "auto" takes the options of the curves.
    module = model_class("spline" if model == "auto" else model)
    for name, kind in (("model_options", module), ("trainer_options", Trainer)):
        if config[name]:
            checker = ArgumentParser(exit_on_error=False)
            checker.add_class_arguments(kind, name, skip={"view_shapes", "n_components"})
            _parse(checker, [f"--{name}={json.dumps(config[name])}"])
    isa = ISA(**_options(config, ISA), random_state=config.random_state)
    unmixes = config.isa or _changed(config, ISA)
    options = {**_options(config, SharedComponents), "cv": config.cv}
    return SharedComponents(**options, model=model, isa=isa if unmixes else False, predictor=False)


def run() -> None:
    arguments = sys.argv[2:]
    if any(word.startswith(("--data", "--model")) for word in arguments):
        # It may name a module in the user's folder.
        sys.path.append(str(Path.cwd()))
    config = _parse(_parser(), arguments)
    reader, fit, out = _reader(config), _estimator(config), Path(config.out).expanduser()
    paths = dict.fromkeys(Source.parse(path).path for path in config.paths)
    annotated = [path for path in paths if path.suffix.lower() in (".h5ad", ".h5mu")]
    # Files of one name in several folders would get one copy.
    annotated = list({path.name: path for path in annotated}.values())
    names = [*FILES, *annotated_names(annotated)]
    check_not_inputs([out / name for name in names], config)
    check_free(out, names, config.overwrite)
    reading = {} if reader is None else _options(config, reader)
    if config.outcome:
        if reader is not FileViews or reading["labels"] not in (None, config.outcome):
            raise InputError("--outcome needs tables, and takes the place of --labels")
        reading["labels"] = config.labels = config.outcome
    command = shlex.join(["nmca", "analyze", *arguments])
    settings = {
        "command": command,
        "model": config.model,
        "cv": config.cv,
        "outcome": config.outcome,
        **_options(config, SharedComponents),
        **reading,
    }
    with noting() as notes:
        if reader is None:
            source = resolve_name(config.data.class_path)(**config.data.get("init_args", {}))
        else:
            source = reader(config.paths, **reading)
        with Progress("Reading"):
            data = source.data
        sizes = ", ".join(f"{n} ({s})" for n, s in zip(data.names, data.shapes, strict=True))
        print(f"Fitting {len(data):,} rows; views and their channels: {sizes}", file=sys.stderr)
        outcome = data.labels if config.outcome else None
        with Progress("Analyzing"):
            analysis = Analysis(fit.fit(data, outcome=outcome), source, settings, notes)
            verdict = analysis.summary["verdict"]
        write_results(analysis, out, config.overwrite, annotated)
    print(*verdict, f"Wrote {out / FILES[0]}", sep="\n")
