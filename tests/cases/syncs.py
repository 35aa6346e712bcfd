"""Correct code that makes Python wait for the GPU without saying so."""

import torch

from tests.cases.base import Case


class FourHiddenSyncs(Case):
    """All four lines should be named. At 16384 rows the branch waits longest."""

    kind = "host-sync"

    def forward(self, batch):
        inputs, labels = batch
        features = self.trunk(inputs)
        if self.fixed:
            return self.loss(features, labels)
        if features.min() == features.max():  # culprit
            features = features + 1
        scale = torch.tensor(0.5, device=inputs.device)  # culprit
        penalty = features[labels == 0].sum() * 1e-6  # culprit
        loss = self.loss(features * scale, labels) + penalty
        self.last = loss.item()  # culprit
        return loss


CASES = [FourHiddenSyncs]
