"""Files of earlier formats, brought to the present one. Nothing else knows of those formats."""

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nmca_lightning._numerics.splines import Basis, Curves
from nmca_lightning._predictor.record import RECORD, Record
from nmca_lightning._storage.values import BUILDERS, decode, encode

State = dict[str, Tensor]
_NOTHING = torch.zeros(0, dtype=torch.float64)
_NO_EXTRAS = dict.fromkeys(("rates", "response_knots", "response", "sensor_noise"), _NOTHING)


def _states(checkpoint: dict[str, Any]) -> Iterator[State]:
    yield checkpoint["state_dict"]
    if training := checkpoint["nmca"].get("training"):
        yield training["weights"]


def _steps(state: State, n_views: int) -> Iterator[tuple[int, State]]:
    """Each view's preparation. What the caller makes of it goes back into the state."""
    for index in range(n_views):
        prefix = f"predictor.preparation.{index}."
        step = {k.removeprefix(prefix): state.pop(k) for k in list(state) if k.startswith(prefix)}
        yield index, step
        state.update({prefix + name: value for name, value in step.items()})


def _absorb_scaling(step: State) -> None:
    """Turn a standardiser, and any curves behind it, into curves alone."""
    mean, gain = (step.pop(name).reshape(-1, 1) for name in ("mean", "gain"))
    if not step.get("knots", _NOTHING).numel():
        step["knots"] = (knots := torch.cat([0 * gain, (mean.abs() + 1) * gain], dim=1))
        step["coefficients"] = Basis(knots).sites
    # A channel that was constant reads as 0 whatever its value.
    at_zero = Curves(Basis(step["knots"]), step["coefficients"])(0 * mean).nan_to_num()
    spare = (mean.abs() + 1) * torch.arange(step["knots"].shape[1])
    step["knots"] = mean + torch.where(gain > 0, step["knots"] / gain, spare)
    step["coefficients"] = torch.where(gain > 0, step["coefficients"], at_zero)
    step |= _NO_EXTRAS


def _from_1(checkpoint: dict[str, Any]) -> None:
    """Format 1 had no ``Predictor``, no factors to fill cells from, and a table of all of U."""
    header, arguments = checkpoint["nmca"], checkpoint["nmca"]["arguments"]
    shapes, names = (
        arguments["view_shapes"],
        [spec["name"] for spec in arguments.get("encoder", [])],
    )
    record = Record(**header.pop("record"), fitted=True, encoder=[*names, None][0] or "mlp")
    record.in_sample = record.held_out
    renamed = {"fronts": "preparation", "towers": "networks", "kernels": "networks"}
    renamed |= {name: name for name in ("heads", "fusion", "unmixing")}
    # The deep models only standardised the channels that now pass curves.
    has_curves = names and {*names} <= {"mlp", "channelwise"} and not arguments.get("random_start")
    for state in _states(checkpoint):
        for key in list(state):
            if (first := key.partition(".")[0]) in renamed:
                state[f"predictor.{renamed[first]}{key.removeprefix(first)}"] = state.pop(key)
        state[RECORD] = record.to_tensor()
        state["predictor.fusion.scales"] = torch.ones_like(state["predictor.fusion.unshared"])
        for index, step in _steps(state, len(shapes)):
            means = zeros = torch.zeros(math.prod(shapes[index]), 1, dtype=torch.float64)
            if "fill" in step:
                means = Curves(Basis(step["knots"]), step["coefficients"])(step.pop("fill"))
                step |= _NO_EXTRAS
            elif has_curves and all(len(shape) == 1 for shape in shapes):
                _absorb_scaling(step)
            step |= {"means": means, "loadings": zeros, "noise": zeros + 1, "quantiles": _NOTHING}
    if training := header.get("training"):
        fields = ("score", "residual_limit", "step", "last_step", "last_score")
        training["best"] = dict(zip(fields, training["best"] + training.pop("judged"), strict=True))
        training["optimizer"] = ["AdamW"]
        for key in [key for key, state in checkpoint["callbacks"].items() if "updated_at" in state]:
            state = checkpoint["callbacks"].pop(key)
            table = {"step": state["updated_at"], "values": state["target"], "rows": None}
            training["target"] = {**table, "schedule": None}


def _estimator_from_2(stored: Any) -> dict[str, Any]:
    """Format 2 held the attributes of the estimator and of its private classes, by their names."""
    classes = "Evidence Parts Scale ViewPredictor _Axes _Link _Regression _Ridge Removal _Effects"
    builders = BUILDERS | dict.fromkeys([*classes.split(), "ISA"], dict) | {"predictor": list}
    old = decode(stored, builders)

    def results(attributes: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in attributes.items() if k.endswith("_") and k[0] != "_"}

    def settings(attributes: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in attributes.items() if "_" not in (k[0], k[-1])}

    def route(p: dict[str, Any], is_raw: bool) -> dict[str, Any]:
        """Its prediction blended two routes, whose shares now lie in their links."""
        place, regressions = int(not is_raw), {}
        for view, r in p["_regressions"].items():
            scale, share = p["_axes"][view][0]["scale"], r["share"][:, None]
            link = r["link"]["weights"][..., 0] * share * scale["deviation"][:, None]
            if is_raw:
                link = np.c_[scale["mean"], (1 - r["share"]) * scale["deviation"]]
            knots = r["link"]["knots"][: link.shape[1] - 2]
            weights = r["plain" if is_raw else "curved"]["weights"]
            regressions[view] = {
                "weights": weights,
                "knots": knots,
                "link": link,
                "units": 0 * link[:, 0],
            }
        return {
            "is_raw": is_raw,
            "axes": [axes(pair[place]) for pair in p["_axes"]],
            "stand_ins": [pair[place] for pair in p["_stand_ins"]],
            "joint": p.get("_joint") and p["_joint"][place],
            "regressions": regressions,
        }

    def axes(a: dict[str, Any]) -> dict[str, Any]:
        return a["scale"] | {"axes": a["axes"], "loses": a["loses"]}

    new = {"settings": settings(old), "results": results(old), "had_groups": old["_grouped"]}
    if isinstance(old["isa"], dict):
        new["settings"]["isa"] = settings(old["isa"])
    if old["isa_"] is not None:
        new["results"]["isa_"] = settings(old["isa_"]) | results(old["isa_"])
    new["outcome"] = None
    new["parts"] = [part.pop("scale") | part for part in old["_parts"]]
    new["removal"], p = old["_removal"], old["_predictor"]
    new["prediction"] = p and {
        "routes": [route(p, True), route(p, False)],
        "limits": p["_limits"],
        "covariates": axes(p["_covariates"]),
    }
    return new


def _from_2(checkpoint: dict[str, Any]) -> None:
    """In format 2, kernels read standardised channels, and so did the curves of windows."""
    header, arguments = checkpoint["nmca"], checkpoint["nmca"]["arguments"]
    if "n_landmarks" in arguments and arguments.get("scaling", "auto") == "auto":
        arguments["scaling"] = "channel"
    for state in _states(checkpoint):
        for _, step in _steps(state, len(json.loads(state[RECORD].numpy().tobytes())["names"])):
            if step.keys() >= {"gain", "knots"}:
                _absorb_scaling(step)
    if "estimator" in checkpoint:
        checkpoint["estimator"] = encode(_estimator_from_2(checkpoint["estimator"]))
    header["format"] = 3


def upgrade(checkpoint: dict[str, Any]) -> None:
    """In place."""
    for step in (_from_1, _from_2)[checkpoint["nmca"]["format"] - 1 :]:
        step(checkpoint)
