"""A trained model's optimiser and scheduler, and what a resumed run may change of them."""

from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from nmca_lightning.encoders.registry import per_view
from nmca_lightning.errors import InputError


def _groups(model: Any) -> list[dict[str, Any]]:
    """Every parameter once: first those at the common rate, then each encoder with its own."""
    rates = per_view(model.hparams["encoder_learning_rate"], len(model.towers), "encoder rates")
    own_rate = {
        parameter: rate
        for tower, rate in zip(model.towers, rates, strict=True)
        for parameter in tower.encoder.parameters()
    }
    groups: dict[float | None, list[Any]] = {None: []}
    for parameter in dict.fromkeys([*model.towers.parameters(), *model.parameters()]):
        groups.setdefault(own_rate.get(parameter), []).append(parameter)
    return [
        {"params": own} | ({} if rate is None else {"lr": rate}) for rate, own in groups.items()
    ]


def _given(model: Any) -> dict[str, float]:
    pairs = {"lr": model.hparams["learning_rate"], "weight_decay": model.hparams["weight_decay"]}
    return {name: value for name, value in pairs.items() if value is not None}


def configure(model: Any) -> Any:
    """What ``configure_optimizers`` returns. Settings given to the model beat the optimiser's."""
    groups, recipe = [_given(model) | group for group in _groups(model)], model.recipe
    if model.optimizer is None:
        # Lightning cannot clip a fused optimiser's gradients under mixed precision.
        fused = not model.trainer.gradient_clip_val
        optimizer = torch.optim.AdamW(
            groups, recipe.learning_rate, weight_decay=recipe.weight_decay, fused=fused
        )
    else:
        optimizer = model.optimizer(groups)
    if model.device.type == "cpu":
        # Each step would otherwise look for a GPU's driver, which costs a tenth of a fast one.
        vars(optimizer)["_accelerator_graph_capture_health_check"] = lambda: None
    for group, own in zip(optimizer.param_groups, _groups(model), strict=True):
        # The base rate travels with the optimiser's state, whatever a scheduler does to "lr".
        group["given_lr"] = group["lr"]
        group["own_lr"] = "lr" in own
    if model.lr_scheduler is None:
        return optimizer
    scheduler = model.lr_scheduler(optimizer)
    config = {"scheduler": scheduler, "interval": model.hparams["lr_scheduler_interval"]}
    if isinstance(scheduler, ReduceLROnPlateau):
        usual = "score" if scheduler.mode == "max" else "val/loss"
        config["monitor"] = getattr(scheduler, "monitor", usual)
        if config["monitor"] == usual and config["interval"] == "step":
            raise InputError(f"ReduceLROnPlateau watches {usual}, which changes only by the epoch")
        if config["monitor"] == "val/loss":
            if model.feed.rows("val") is None:
                raise InputError("Without validation rows, give ReduceLROnPlateau mode='max'")
            config["frequency"] = model.trainer.check_val_every_n_epoch or 1
    return {"optimizer": optimizer, "lr_scheduler": config}


def kinds(trainer: Any) -> list[str]:
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    return [type(own).__name__ for own in (*trainer.optimizers, *schedulers)]


def settings(trainer: Any) -> dict[str, Any]:
    """The optimiser's class and first rates, and the scheduler's class."""
    group = trainer.optimizers[0].param_groups[0]
    rates = {
        "learning_rate": group.get("given_lr", group["lr"]),
        "weight_decay": group.get("weight_decay", 0),
    }
    return {"optimizer": ", ".join(kinds(trainer)), **rates}


def prepare_resuming(model: Any, checkpoint: dict[str, Any], saved_kinds: list[str]) -> None:
    """Edit the saved optimiser, so that a rate or decay that the user gives now takes effect."""
    fresh = model.configure_optimizers()
    optimizer = fresh["optimizer"] if isinstance(fresh, dict) else fresh
    if not isinstance(optimizer, Optimizer) or "given_lr" not in optimizer.param_groups[0]:
        return  # The model has an optimiser of its own.
    names = [type(optimizer).__name__]
    names += [type(fresh["lr_scheduler"]["scheduler"]).__name__] if isinstance(fresh, dict) else []
    saved_groups = checkpoint["optimizer_states"][0]["param_groups"]
    if names[: len(saved_kinds)] != saved_kinds or len(saved_groups) != len(optimizer.param_groups):
        raise InputError(
            f"Cannot resume: the run had {' and '.join(saved_kinds)} with {len(saved_groups)} "
            "learning rates. Give the same optimiser and scheduler again, as its config.yaml does"
        )
    given = {"lr", "weight_decay"} if model.optimizer else _given(model)
    for number, (saved, new) in enumerate(zip(saved_groups, optimizer.param_groups, strict=True)):
        # Parameters that the saved optimiser did not have start afresh.
        saved["params"] += range(len(saved["params"]), len(new["params"]))
        saved.setdefault("given_lr", saved["lr"])
        if "weight_decay" in given and "weight_decay" in new:
            saved["weight_decay"] = new["weight_decay"]
        if ("lr" in given or new["own_lr"]) and new["given_lr"] != saved["given_lr"]:
            ratio = saved["lr"] / saved["given_lr"] if saved["given_lr"] else 1
            saved |= {"given_lr": new["given_lr"], "lr": ratio * new["given_lr"]}
            for scheduler in checkpoint["lr_schedulers"]:
                if "base_lrs" in scheduler:
                    scheduler["base_lrs"][number] = saved["initial_lr"] = new["initial_lr"]
        saved.update({key: new[key] for key in new.keys() - saved.keys()})
