"""A Trainer's data as ``Rows``, for the passes that a model makes outside its steps."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor
from torch.utils.data import DistributedSampler

from nmca_lightning._data.bundle import Bundle
from nmca_lightning._data.rows import Batch, Rows, Views
from nmca_lightning._data.viewset import ViewSet, default_names
from nmca_lightning._notices import some
from nmca_lightning._numerics.moments import present
from nmca_lightning._numerics.processes import Processes
from nmca_lightning.datamodules.base import MultiviewDataModule
from nmca_lightning.datamodules.batches import batch_hook, edits_batches
from nmca_lightning.errors import InputError

# Limits on what is kept of a loader: its values, and the rows of one that may never end.
_MOST_VALUES, _MOST_STREAMED = 2**27, 100_000
# A Trainer's limit on batches does not cut a pass below this many rows.
_FEWEST_ROWS = 1000


def _outline(batch: Any) -> str:
    if isinstance(batch, Mapping):
        return f"a dict with the keys {some(list(batch))}"
    parts = [type(part).__name__ for part in batch] if isinstance(batch, list | tuple) else []
    return f"a {type(batch).__name__}" + f" of {some(parts)}" * bool(parts)


def as_batch(batch: Any) -> Batch:
    """From a sequence of the views' tensors, that sequence and labels, or a dict with "views"."""
    if isinstance(batch, Batch):
        # Lightning and the user's hooks make plain lists of the views.
        is_whole = getattr(batch.views, "context", None) is batch.context
        return batch if is_whole else batch._replace(views=Views(batch.views, batch.context))
    fields = dict(batch) if isinstance(batch, Mapping) else {"views": batch}
    if isinstance(batch, Sequence) and len(batch) == 2 and isinstance(batch[0], Sequence):
        fields = {"views": batch[0], "labels": batch[1]}
    views = fields.get("views")
    views = [*map(Bundle.wrap, views)] if isinstance(views, Sequence) else []
    if not views or not all(isinstance(view, Tensor | Bundle) for view in views):
        raise InputError(
            'A batch must be a sequence of the views, or a dict that has one as "views". '
            f"Each view is a tensor, or a dict or tuple of them; this batch is {_outline(batch)}"
        )
    del fields["views"]
    views = [view[:, None] if view.ndim == 1 else view for view in views]
    return Batch(
        [view.float() if view.dtype == torch.bool else view for view in views],
        labels=fields.pop("labels") if isinstance(fields.get("labels"), Tensor) else None,
        sources=fields.pop("sources", None),
        extras=fields,
    )


def _joined(parts: Sequence[Any]) -> np.ndarray | None:
    """The parts end to end; None unless all are tensors with rows of one shape."""
    if (
        not all(isinstance(part, Tensor) for part in parts)
        or len({part.shape[1:] for part in parts}) > 1
    ):
        return None
    whole = torch.cat(list(parts))
    return (whole.float() if whole.dtype == torch.bfloat16 else whole).numpy()


class Collected(Rows):
    """Batches that were read from a loader.

    A view whose batches differ in length, or that is a ``Bundle``, is there only when iterating;
    ``take`` gives 0 for it.
    """

    def __init__(self, batches: list[Batch]) -> None:
        columns = [
            _joined(parts) for parts in zip(*(batch.views for batch in batches), strict=True)
        ]
        count = sum(len(batch.views[0]) for batch in batches)
        self.ragged = batches if any(view is None for view in columns) else []
        views = [np.zeros((count, 1)) if view is None else view for view in columns]
        labels = _joined([batch.labels for batch in batches])
        names, index = default_names(len(views)), np.arange(count)
        for name, view in zip(names, views, strict=True):
            if np.isinf(view).any():
                raise InputError(f"{name} holds infinite values. Mark what is missing with NaN")
        labels = labels if labels is not None and labels.ndim == 1 else None
        super().__init__(ViewSet(views, names, [None] * len(views), index, labels), index)

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.ragged) if self.ragged else super().__iter__()

    def sample(self, limit: int) -> Rows:
        if not self.ragged or self.count <= limit:
            return super().sample(limit)
        return Collected(self.ragged[:: math.ceil(self.count / limit)])

    def share(self, processes: Processes) -> Rows:
        if not self.ragged:
            return super().share(processes)
        own = self.ragged[processes.span(len(self.ragged))]
        return Collected(own) if own else self.at(self.index[:0])


class Feed:
    """The rows behind a Trainer's loaders, as its steps see them.

    Those of a ``MultiviewDataModule`` are read in place. Any other loader is read once, through
    the batch hooks, and a bounded random sample is kept. Steps still read it afresh.

    Attributes:
        source: The Trainer's DataModule, if it is one of ours.
        batch_size: That of a training step, once it is known; else 0.
        direct: Whether a step sees the source's rows as they are.
    """

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.processes = Processes.of(trainer)
        source = self.trainer.datamodule
        self.source = source if isinstance(source, MultiviewDataModule) else None
        loaders = (f"{part}_dataloader" for part in ("train", "val"))
        self._own_loaders = self.source is not None and all(
            getattr(type(source), name) is getattr(MultiviewDataModule, name) for name in loaders
        )
        self.direct = self._own_loaders and not edits_batches(trainer)
        if self.source is not None and not self.direct and self.source.data.covariates:
            raise InputError("Covariates need the DataModule's own loaders, without batch hooks")
        self.batch_size = 0 if self.source is None else self.source.batch_size
        self._collected: dict[str, Rows | None] = {}

    def rows(self, part: str) -> Rows | None:
        """The ``"train"`` or ``"val"`` rows, if any. Every process must make the first call."""
        if self.source is not None and self.direct:
            return self.source.rows(part) if self.source.rows(part).count else None
        if part not in self._collected:
            # Hooks often ask the Trainer whether to augment.
            stage = self.trainer.state.stage
            setattr(self.trainer, "training" if part == "train" else "validating", True)
            self.trainer.lightning_module.to(self.trainer.strategy.root_device)
            with torch.no_grad():
                loaders = enumerate(self._loaders(part))
                own = [batch for n, loader in loaders for batch in self._read(loader, n, part)]
            self.trainer.state.stage = stage
            batches = list(chain(*self.processes.gather(own)))
            self._collected[part] = Collected(batches) if batches else None
        return self._collected[part]

    def collected(self, part: str) -> Rows | None:
        """Those rows, if one process can have them without the others."""
        return self.rows(part) if self.direct else self._collected.get(part)

    def may_lack_views(self) -> bool:
        """Whether a training row may lack a view."""
        rows: Iterable[Batch] = self.rows("train") or []
        return not self.direct or any(not present(v).all() for block in rows for v in block.views)

    def _loaders(self, part: str) -> list[Any]:
        if self.source is not None and self._own_loaders:
            return [self.source.rows(part).share(self.processes)]
        if part == "val" and not self.trainer.enable_validation:
            return []
        # A Trainer shows its loaders only once a loop has set them up.
        loop = self.trainer.fit_loop
        (loop if part == "train" else loop.epoch_loop.val_loop).setup_data()
        found = self.trainer.train_dataloader if part == "train" else self.trainer.val_dataloaders
        found = list(found.values()) if isinstance(found, Mapping) else found
        if isinstance(found, list | tuple) and all(hasattr(own, "dataset") for own in found):
            if part == "train":
                raise InputError("Give one training loader, whose batches hold all the views")
            return list(found)
        return [] if found is None else [found]

    def _seen(self, loader: Iterable[Any], index: int) -> Iterator[Batch]:
        """Each batch after the hooks, on the CPU, without the rows that pad a process's share."""
        before, transfer, after = (
            batch_hook(self.trainer, name)
            for name in (
                "on_before_batch_transfer",
                "transfer_batch_to_device",
                "on_after_batch_transfer",
            )
        )
        left, sampler = math.inf, getattr(loader, "sampler", None)
        if isinstance(sampler, DistributedSampler):
            left = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
        for raw in loader:
            raw = self.trainer.precision_plugin.convert_input(raw)
            moved = transfer(before(raw, index), self.trainer.strategy.root_device, index)
            batch = move_data_to_device(as_batch(after(moved, index)), "cpu")
            yield _picked(batch, torch.arange(len(batch.views[0])) < left)
            left -= len(batch.views[0])

    def _read(self, loader: Any, index: int, part: str) -> list[Batch]:
        try:
            n_batches = len(loader)
        except TypeError:
            n_batches = 0
        limit = self.trainer.num_training_batches if part == "train" else math.inf
        limit = math.inf if self._own_loaders else limit
        kept, n_rows, generator = [], 0, torch.Generator().manual_seed(0)
        for number, batch in enumerate(self._seen(loader, index), 1):
            size, n_values = len(batch.views[0]), sum(view.numel() for view in batch.views)
            if part == "train" and not self._own_loaders:
                self.batch_size = size if number == 1 else max(size, self.batch_size)
            room = _MOST_VALUES / self.processes.size / max(1, n_values)
            chosen = torch.rand(size, generator=generator) * min(n_batches, limit) < room
            kept += [_picked(batch, chosen)] if chosen.any() else []
            n_rows += size
            is_full = not n_batches and (number >= room or n_rows >= _MOST_STREAMED)
            if is_full or (number >= limit and n_rows >= _FEWEST_ROWS):
                break
        else:
            if isinstance(loader, Iterator):
                raise InputError(
                    "A fit reads its data once before it trains, which used this iterator up. "
                    "Wrap it in an IterableDataset that starts again"
                )
        if getattr(loader, "persistent_workers", False):
            # Such a loader has one iterator, which the Trainer is about to use.
            iter(loader)
        return kept


def _picked(batch: Batch, chosen: Tensor) -> Batch:
    labels = None if batch.labels is None else batch.labels[chosen]
    return Batch([view[chosen] for view in batch.views], None, labels)
