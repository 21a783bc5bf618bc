"""How far a fit can be trusted: held-out figures, p-values, the choice of K, and the theory."""

from nmca_lightning.evidence.result import LEVEL, Evidence
from nmca_lightning.evidence.theory import Condition, theory_conditions

__all__ = ["LEVEL", "Condition", "Evidence", "theory_conditions"]
