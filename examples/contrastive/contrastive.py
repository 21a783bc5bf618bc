from itertools import combinations

import torch
from torch.nn.functional import logsigmoid, normalize

from nmca_lightning.models import GradientModel


class Contrastive(GradientModel):
    """The sigmoid loss (Zhai et al., 2023): each pair of rows is judged the same sample or not."""

    def __init__(self, view_shapes, n_components=None, temperature: float = 0.2, **kwargs):
        super().__init__(view_shapes, n_components, **kwargs)
        self.log_temperature = torch.nn.Parameter(torch.tensor(temperature).log())

    def losses(self, views, batch):
        units = [normalize(self.processes.gather_rows(view.embedding)) for view in views]
        signs = 2 * torch.eye(len(units[0]), device=self.device) - 1
        scores = ((a @ b.T - 1) / self.log_temperature.exp() for a, b in combinations(units, 2))
        return {"contrast": -sum(logsigmoid(signs * score).sum(dim=1).mean() for score in scores)}
