"""SPM's Multi-modal Face Dataset, and the scoring of the paper's Table VI."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from nmca_lightning._data.viewset import ViewSet
from nmca_lightning._design.design import Split, split_units
from nmca_lightning._readers.faces import CONDITIONS, TIMES, read_faces
from nmca_lightning.datamodules.base import MultiviewDataModule
from nmca_lightning.errors import InputError
from nmca_lightning.views import pair_views
from nmca_lightning.views.view import View


class Faces(MultiviewDataModule):
    """EEG and MEG of one person who sees faces and scrambled faces. A row is one instant.

    The two were recorded separately, so each EEG trial gets a random MEG trial of its condition,
    and rows pair by time in the trial. No trial is used twice. Both conditions get the number of
    trials that the scarcest has, so that chance is an error of one half.

    Args:
        root: The folder that holds EEG and MEG, from the SPM5 or the SPM8/12 release.
        split_by: "trial" keeps each trial in one part. "sample" is the paper's split: it puts
            neighbouring instants of a trial on both sides, which flatters every method.
    """

    def __init__(
        self,
        root: str | Path = "data/mmfaces",
        split_by: Literal["trial", "sample"] = "trial",
        batch_size: int = 1000,
        val_fraction: float = 0.05,
        test_fraction: float = 0.05,
        seed: int = 0,
    ) -> None:
        super().__init__(batch_size, val_fraction, test_fraction, seed)
        if split_by not in ("trial", "sample"):
            raise InputError(f"split_by must be 'trial' or 'sample', not {split_by!r}")
        self.root, self.split_by = root, split_by

    def load(self) -> ViewSet:
        modalities = read_faces(self.root)
        n_each = min(
            int(np.sum(t.conditions == c)) for t in modalities.values() for c in CONDITIONS
        )
        if not n_each:
            raise InputError(f"The EEG or the MEG in {self.root} lacks one of the conditions")
        rng = np.random.default_rng(self.seed)
        chosen = {
            name: np.concatenate(
                [rng.permutation(np.flatnonzero(t.conditions == c))[:n_each] for c in CONDITIONS]
            )
            for name, t in modalities.items()
        }
        pairs = zip(chosen["eeg"], chosen["meg"], strict=True)
        ids = [f"eeg{eeg}:meg{meg}:{time}" for eeg, meg in pairs for time in TIMES.tolist()]
        keys = {"id": np.array(ids, object)}
        views = [
            View(t.values[chosen[name]].reshape(len(ids), -1), name, name, t.channels, keys)
            for name, t in modalities.items()
        ]
        labels = np.repeat(CONDITIONS, n_each * len(TIMES))
        trials = np.repeat(np.arange(2 * n_each), len(TIMES))
        return pair_views(views, labels=labels, groups=trials if self.split_by == "trial" else None)

    def make_split(self) -> Split:
        """Split one condition and mirror it in the other, so that each part is balanced."""
        half, groups = len(self.data) // 2, self.data.groups
        if groups is None:
            # The paper's split ignores the order of the rows.
            return split_units(
                np.arange(2 * half), self.val_fraction, self.test_fraction, self.seed
            )
        split = split_units(groups[:half], self.val_fraction, self.test_fraction, self.seed)
        return Split(*(np.r_[rows, rows + half] for rows in (split.train, split.val, split.test)))


def classification_errors(
    components: Sequence[ArrayLike], data: MultiviewDataModule
) -> dict[str, dict[str, float]]:
    """Table VI's scores: linear classifiers learn on the validation rows and are tested.

    Each view is classified from its own components alone. Rows were paired by their label, so
    anything made from both views of a test row has seen that label.

    Args:
        components: One (rows, K) array a view, for all of ``data``'s rows, in order.

    Returns:
        The share of test rows that are wrong, by classifier ("svm", "logistic") and view name.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import LinearSVC

    labels, val, test = data.data.labels, data.split.val, data.split.test
    arrays = [np.asarray(scores) for scores in components]
    if [len(scores) for scores in arrays] != [len(data.data)] * len(data.data.views):
        raise InputError(f"Give the components of each view, for all {len(data.data)} rows")
    if labels is None or not len(val) or not len(test):
        raise InputError("Classification needs labels, validation rows and test rows")
    classifiers = {"svm": LinearSVC(dual=False), "logistic": LogisticRegression(max_iter=1000)}
    errors: dict[str, dict[str, float]] = {kind: {} for kind in classifiers}
    for kind, classifier in classifiers.items():
        for name, scores in zip(data.data.names, arrays, strict=True):
            fitted = make_pipeline(StandardScaler(), classifier).fit(scores[val], labels[val])
            errors[kind][name] = float(np.mean(fitted.predict(scores[test]) != labels[test]))
    return errors
