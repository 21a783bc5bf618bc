"""Trainers for the command line and the estimator."""

from nmca_lightning.training.quiet import quiet_lightning

__all__ = ["quiet_lightning"]
