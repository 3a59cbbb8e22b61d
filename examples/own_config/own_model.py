"""A custom model: a function or class that takes the number of classes. Editing this file changes the group ids."""

from torch import nn


def build_tiny_net(classes: int, width: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, width, 7, stride=3),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(width, classes),
    )
