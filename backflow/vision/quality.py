"""The accuracy and quality of a base model."""

import torch
from scipy.stats import binomtest
from torch import nn
from torch.nn import functional

from backflow.protocol.divergences import tv
from backflow.protocol.rng import make_generator
from backflow.vision.sampler import ImageDataset
from backflow.vision.training import DivergenceError

EVAL_BATCH_SIZE = 256
DEGENERATE_TV = 1e-6  # no held-out prediction differs from their mean by more
LOSS_EXAMPLE_COUNT = 2048
MAX_RELATIVE_LOSS = 0.92  # docs/protocol.md lists the measured values on both sides
MAX_UNDERFIT_GAIN = 10  # accuracy over chance; with many classes, a large gain may lower the loss only a little


@torch.no_grad()
def evaluate_model(model: nn.Module, images: ImageDataset, is_trained: bool) -> tuple[float, str]:
    """Return the held-out accuracy, and the first quality that applies.

    The qualities are `degenerate`, `chance` (no better than the majority class, at 1%), `underfit` (only if
    `is_trained`, that is, by base training) and `ok`.
    """
    model.eval()
    labels = images.test_y
    logits = torch.cat([model(images.get_held_out(rows)) for rows in torch.arange(len(labels)).split(EVAL_BATCH_SIZE)])
    if not logits.isfinite().all():
        raise DivergenceError("The base model has diverged: its predictions are not finite. Lower stage.lr.")
    probabilities = logits.double().softmax(-1)
    correct = int((logits.argmax(-1) == labels).sum())
    accuracy, majority_share = correct / len(labels), int(labels.cpu().bincount().max()) / len(labels)
    if tv(probabilities, probabilities.mean(0)).max() < DEGENERATE_TV:
        return accuracy, "degenerate"
    if binomtest(correct, len(labels), majority_share, alternative="greater").pvalue >= 0.01:
        return accuracy, "chance"
    may_be_underfit = is_trained and accuracy < MAX_UNDERFIT_GAIN * majority_share
    is_underfit = may_be_underfit and compute_relative_loss(model, images) > MAX_RELATIVE_LOSS
    return accuracy, "underfit" if is_underfit else "ok"


@torch.no_grad()
def compute_relative_loss(model: nn.Module, images: ImageDataset) -> float:
    """Return the loss on a fixed sample of training images over the entropy of the training labels.

    That entropy is the least loss of a model that ignores its input, for any number of classes and any imbalance.
    """
    generator = make_generator("training loss")
    rows = torch.randperm(len(images.labels), generator=generator)[:LOSS_EXAMPLE_COUNT]
    batches = (images.sample_batch(chunk, generator, "none") for chunk in rows.split(EVAL_BATCH_SIZE))
    losses = torch.cat([functional.cross_entropy(model(x), y, reduction="none") for x, y in batches])
    entropy = torch.special.entr(images.labels.bincount() / len(images.labels)).sum()
    return float(losses.mean().cpu() / entropy)
