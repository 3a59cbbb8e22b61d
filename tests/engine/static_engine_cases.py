"""User code that the static engine must either reproduce or reject."""

import itertools
import random

import torch
from torch import nn

from backflow.vision.backbones import mlp


class Scaled(nn.Module):
    """An MLP whose training logits are scaled by a value that depends on `source`."""

    def __init__(self, classes, source):
        super().__init__()
        self.iterator = itertools.count(1)
        self.network, self.source, self.call_count = mlp(classes, width=16), source, 0

    def forward(self, images):
        logits = self.network(images)
        if not self.training:
            return logits
        if self.source == "counter":
            self.call_count += 1
            return logits * (1 if self.call_count < 1000 else 2)
        if self.source == "iterator":
            return logits * (1 + next(self.iterator) % 7)
        if self.source == "random":
            return logits * (1 if random.random() < 0.999 else 2)
        return logits * (1 + torch.tanh(logits.abs().max()).item())


def build_dropout_mlp(classes):
    return nn.Sequential(nn.Dropout(0.3), mlp(classes, width=16))


def build_closure_mlp(classes):
    """A deep copy of this model still runs the weights of the original."""
    model = mlp(classes, width=16)
    forward = model.forward
    model.forward = lambda images: forward(images)
    return model


def build_dampened_sgd(model, lr, momentum, weight_decay):
    """Its first step differs from a step with zero momentum buffers."""
    return torch.optim.SGD(model.parameters(), lr, momentum, dampening=0.5, weight_decay=weight_decay)


def damp_momentum(own, other, fresh):
    own["momentum_buffer"].mul_(0.5).add_(other["momentum_buffer"].mean())
    return own


def build_overflowing_sgd(model, lr, momentum, weight_decay):
    """SGD that writes NaN at the full rate in the steps whose gradient has one arbitrary, rare property."""
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum, weight_decay=weight_decay, fused=True)
    bias = optimizer.param_groups[0]["params"][-1]

    def overflow(*_):
        if optimizer.param_groups[0]["lr"] == lr:
            bias.data.masked_fill_((100 * bias.grad[0]).frac().abs() < 0.02, torch.nan)

    optimizer.register_step_post_hook(overflow)
    return optimizer
