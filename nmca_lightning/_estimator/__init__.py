"""Every model behind scikit-learn's interface."""

from nmca_lightning._estimator.fitting import SharedComponents

__all__ = ["SharedComponents"]
