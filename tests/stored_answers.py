"""Everything that a saved estimator can say, as named arrays."""

import numpy as np

FIGURES = ["correlations", "intervals", "linear", "p_values", "null", "stability", "unmixed"]
ATTRIBUTES = [
    *("n_components_", "correlations_", "p_values_", "shared_by_", "loadings_", "weights_"),
    *("variance_explained_", "variance_split_", "view_correlations_", "n_features_in_"),
]


def answers(fit, views, covariates=None, groups=None):
    given = views if fit.columns is None else np.hstack(views)
    found = {name: getattr(fit, name) for name in ATTRIBUTES}
    found |= {name: getattr(fit.evidence_, name) for name in FIGURES}
    for name in ("transform", "shared", "private"):
        found[name] = getattr(fit, name)(given, covariates, groups)
    found["predict_view"] = fit.predict_view(given, 0, covariates=covariates)
    if fit.model != "kcca":
        found["linearize"] = fit.linearize(given)
    if fit.n_components_ and not fit.depth:
        found["remove"] = fit.remove(given, [0], covariates, groups)
    if fit.isa_ is not None:
        found |= {"isa": fit.isa_.components_, "groups": fit.groups_}
    return {
        name: np.concatenate([np.ravel(x) for x in (value if type(value) is list else [value])])
        for name, value in found.items()
        if value is not None
    }
