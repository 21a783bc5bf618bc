"""Models attach ``Scores``, ``Settings``, ``Figures`` and ``ProcrustesUpdate`` by themselves."""

from nmca_lightning.callbacks.figures import Figures
from nmca_lightning.callbacks.procrustes import ProcrustesUpdate
from nmca_lightning.callbacks.scores import Scores, Settings
from nmca_lightning.callbacks.status import StatusLine
from nmca_lightning.callbacks.writer import ComponentWriter

__all__ = ["ComponentWriter", "Figures", "ProcrustesUpdate", "Scores", "Settings", "StatusLine"]
