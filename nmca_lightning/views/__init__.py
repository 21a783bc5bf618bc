"""From arrays and data frames to a checked ``ViewSet``: ids, pairing and missing values."""

from nmca_lightning.views.covariates import covariate_codes
from nmca_lightning.views.gather import pair_views

__all__ = ["covariate_codes", "pair_views"]
