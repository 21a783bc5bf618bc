"""One test of the separation theorem on sources with a known answer."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from nmca_lightning.isa.amari import amari_index
from nmca_lightning.isa.estimator import ISA
from nmca_lightning.isa.ica import fast_ica
from nmca_lightning.isa.signals import Groups, consecutive, from_labels, to_labels
from nmca_lightning.isa.sources import SOURCE_SETS, draw_source_set

SOURCE_NAMES = list(SOURCE_SETS)


def true_groups(product: np.ndarray, sizes: list[int]) -> Groups:
    """The rows of unmixing × mixing, each given to the source that it holds most of."""
    groups = consecutive(sizes)
    labels = to_labels(groups)
    power = np.column_stack([np.square(product[:, group]).sum(axis=1) for group in groups])
    shares = power / power.sum(axis=1, keepdims=True)
    return from_labels(labels[linear_sum_assignment(shares[:, labels], maximize=True)[1]])


def theorem_trial(source_name: str, n_rows: int, seed: int) -> dict[str, float]:
    """Unmix a random Gaussian mixture of one of ``SOURCE_NAMES``.

    Returns:
        The Amari indices ``isa`` and ``two_step`` (``refine=False``), both given the sizes, and
        ``fastica``, given the true grouping; and ``right_groups``, 1 if ``ISA`` finds that
        grouping with nothing given and 0 if not.
    """
    rng = np.random.default_rng(seed)
    sources, sizes = draw_source_set(source_name, n_rows, rng)
    mixing = rng.standard_normal((sum(sizes), sum(sizes)))
    data = sources @ mixing.T
    free = sized = ISA(random_state=seed).fit(data)
    # Sizes change nothing but the order when the search arrives at them by itself.
    if sorted(map(len, free.groups_)) != sorted(sizes):
        sized = ISA(sizes, random_state=seed).fit(data)
    plain = ISA(sizes, refine=False, random_state=seed).fit(data)
    baseline = fast_ica(data.T, seed, max_iter=500, tol=1e-6) @ mixing
    return {
        "isa": amari_index(sized.components_ @ mixing, sizes, sized.groups_),
        "two_step": amari_index(plain.components_ @ mixing, sizes, plain.groups_),
        "fastica": amari_index(baseline, sizes, true_groups(baseline, sizes)),
        "right_groups": float(free.groups_ == true_groups(free.components_ @ mixing, sizes)),
    }
