from itertools import permutations

import torch
from torch.nn.functional import cross_entropy, normalize

from nmca_lightning.models import GradientModel


class Contrastive(GradientModel):
    """InfoNCE: each row's embedding must pick out the same row in every other view."""

    def __init__(self, view_shapes, n_components=None, temperature: float = 0.2, **kwargs):
        super().__init__(view_shapes, n_components, **kwargs)
        self.log_temperature = torch.nn.Parameter(torch.tensor(temperature).log())

    def losses(self, views, batch):
        units = [normalize(self.processes.gather_rows(view.embedding)) for view in views]
        rows = torch.arange(len(units[0]), device=self.device)
        scores = (a @ b.T / self.log_temperature.exp() for a, b in permutations(units, 2))
        return {"contrast": sum(cross_entropy(score, rows) for score in scores)}
