"""Modules of a user's own, which fail on a row whose last input, a number, is far out."""

import torch
from torch import nn


class NanOnOutlier(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs) * torch.where(inputs[:, -1:] > 9, torch.nan, 1)


class CrashOnOutlier(nn.Linear):
    def forward(self, inputs):
        if (inputs[:, -1] > 9).any():
            raise ZeroDivisionError("an outlier")
        return super().forward(inputs)


class Centred(nn.Linear):
    """It has state that is no parameter."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.register_buffer("mean", torch.zeros(inputs))

    def forward(self, inputs):
        centred = inputs - self.mean
        if self.training:
            self.mean.lerp_(inputs.detach().mean(0), 0.1)
        return super().forward(centred)


class Branching(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs / max(inputs.abs().max().item(), 1))


class Counting(nn.Linear):
    calls = 0

    def forward(self, inputs):
        self.calls += self.training
        return super().forward(inputs) * min(self.calls / 10 + 0.1, 1)


class Rebinding(Centred):
    def forward(self, inputs):
        self.mean = self.mean.clone()
        return super().forward(inputs)


SCALE = [1.0]


class Secretive(nn.Linear):
    """It reads a number that something else changes."""

    def forward(self, inputs):
        return super().forward(inputs) * SCALE[0]


class Synchronising(nn.Linear):
    """It waits for a GPU, which no capture allows, and shows no sign of that on other devices."""

    def forward(self, inputs):
        if inputs.is_cuda:
            inputs.sum().item()
        return super().forward(inputs)


class Tangled(nn.Module):
    """One layer is registered twice, and one parameter is read through a list."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.layer, self.last = nn.Linear(inputs, inputs), nn.Parameter(torch.ones(inputs, outputs) / inputs)
        self.twice, self.hidden = nn.Sequential(self.layer, nn.Tanh(), self.layer), [self.last]

    def forward(self, inputs):
        return self.twice(inputs) @ self.hidden[0]
