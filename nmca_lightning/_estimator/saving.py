"""A whole fit in a checkpoint: the model's state, and beside it these named entries."""

from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from nmca_lightning._estimator.applying import FittedComponents
from nmca_lightning._pipeline.solved import SOLVERS
from nmca_lightning._storage.files import KEY, header, read_checkpoint, write_checkpoint
from nmca_lightning._storage.values import decode, encode, plain
from nmca_lightning.errors import InputError
from nmca_lightning.evidence.result import Evidence
from nmca_lightning.isa.estimator import ISA

if TYPE_CHECKING:
    from nmca_lightning.models import MultiviewModel


def _results(estimator: object) -> dict[str, Any]:
    """The public attributes that a fit sets, whose names no release changes."""
    return {k: v for k, v in vars(estimator).items() if k.endswith("_") and not k.startswith("_")}


def save_fit(fit: FittedComponents, path: str | Path) -> None:
    predictor, settings, results = fit._fitted(), fit.get_params(deep=False), _results(fit)
    settings["model"] = fit.model if isinstance(fit.model, str) else None
    if isinstance(settings["isa"], ISA):
        settings["isa"] = settings["isa"].get_params()
    if (isa := results["isa_"]) is not None:
        results["isa_"] = isa.get_params() | _results(isa)
    results["evidence_"] = results["evidence_"] and asdict(results["evidence_"])
    if fit._solver is None:
        name, arguments, state = (
            type(fit.model_).__name__,
            fit.model_.arguments(),
            fit.model_.state_dict(),
        )
    else:
        sizes = {"view_shapes": predictor.shapes, "n_components": predictor.n_components}
        name, arguments = fit._solver.module, plain(sizes | asdict(fit._solver))
        state = {"placeholder": torch.zeros(()), **predictor.state_dict(prefix="predictor.")}
    entries = {
        "settings": settings,
        "results": results,
        "had_groups": fit._had_groups,
        "parts": fit._parts,
        "removal": fit._removal,
        "prediction": fit._prediction,
        "outcome": fit._outcome,
    }
    write_checkpoint(
        {**header(name, arguments), "state_dict": state, "estimator": encode(entries)}, path
    )


def _module(checkpoint: dict[str, Any], model: Any, arguments: dict[str, Any]) -> "MultiviewModel":
    from nmca_lightning.models.catalog import model_class, saved_class
    from nmca_lightning.models.checkpoints import rebuild

    return rebuild(
        saved_class(checkpoint) if model is None else model_class(model), checkpoint, arguments
    )


def load_fit(
    fit: FittedComponents, path: str | Path, model: Any, arguments: dict[str, Any]
) -> None:
    checkpoint = read_checkpoint(path)
    if "estimator" not in checkpoint:
        raise InputError(f"{path} holds only a model; read it with nmca_lightning.load")
    saved, state = checkpoint[KEY]["arguments"], checkpoint["state_dict"]
    solver = next((s for s in SOLVERS.values() if s.module == checkpoint[KEY]["model"]), None)
    try:
        entries = decode(checkpoint["estimator"])
        settings, results = entries["settings"], entries["results"]
        if solver is None or model is not None or arguments:
            fit._solver, fit._module = None, _module(checkpoint, model, arguments)
            fit._predictor = fit._module.predictor
        else:
            fit._solver = solver(
                **{f.name: saved[f.name] for f in fields(solver) if f.name in saved}
            )
            fit._predictor = fit._solver.build(
                [*map(tuple, saved["view_shapes"])], saved["n_components"]
            )
            del state["placeholder"]
            fit._predictor.eval().load_state_dict(
                {k.removeprefix("predictor."): v for k, v in state.items()}
            )
        if isinstance(settings["isa"], dict):
            settings["isa"] = ISA(**settings["isa"])
        if (attributes := results["isa_"]) is not None:
            results["isa_"] = ISA()
            results["isa_"].__dict__.update(attributes)
        results["evidence_"] = results["evidence_"] and Evidence(**results["evidence_"])
        fit.__dict__.update(settings | results)
        fit._had_groups, fit._parts = entries["had_groups"], entries["parts"]
        fit._outcome = entries["outcome"]
        fit._removal, fit._prediction = entries["removal"], entries["prediction"]
    except InputError:
        raise
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error!r}") from error
    fit.model = fit.model or type(fit.model_)
