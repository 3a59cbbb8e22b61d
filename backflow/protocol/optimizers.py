"""The `optimizer` group. Each builder takes the model and the regime's `lr` and `momentum`; docs/configuration.md
gives their meaning for each optimizer."""

from torch import nn, optim

from backflow.errors import BackflowError


def sgd(model: nn.Module, lr: float, momentum: float, weight_decay: float, nesterov: bool = False) -> optim.Optimizer:
    # Without momentum the two methods are the same, and torch rejects nesterov=True.
    nesterov = nesterov and momentum > 0
    return optim.SGD(model.parameters(), lr, momentum, weight_decay=weight_decay, nesterov=nesterov, fused=True)


def adamw(
    model: nn.Module, lr: float, momentum: float, weight_decay: float, lr_factor: float, beta2: float
) -> optim.Optimizer:
    return optim.AdamW(model.parameters(), lr * lr_factor, (momentum, beta2), weight_decay=weight_decay, fused=True)


def rmsprop(
    model: nn.Module, lr: float, momentum: float, weight_decay: float, lr_factor: float, alpha: float
) -> optim.Optimizer:
    # Its buffer sums normalised gradients, so 1 − μ keeps a step near the rate, as in Adam.
    rate = lr * lr_factor * (1 - momentum)
    return optim.RMSprop(model.parameters(), rate, alpha, momentum=momentum, weight_decay=weight_decay)


def muon(
    model: nn.Module, lr: float, momentum: float, weight_decay: float, lr_factor: float, beta2: float
) -> list[optim.Optimizer]:
    """Muon for the hidden 2-D weights, that is all but the first and the last layer's, and AdamW for the rest."""
    layers = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv2d | nn.Embedding)]
    boundary_weights = {layer.weight for layer in (*layers[:1], *layers[-1:])}
    hidden = [weight for weight in model.parameters() if weight.ndim == 2 and weight not in boundary_weights]
    if not hidden:
        raise BackflowError(
            "optimizer=muon: this model has no hidden 2-D weight, so all of it would run under AdamW. "
            "Use model=mlp or model=vit_b16, or optimizer=adamw."
        )
    other_weights = [weight for weight in model.parameters() if weight not in set(hidden)]
    rate = lr * lr_factor
    return [
        optim.Muon(hidden, rate, weight_decay, momentum, adjust_lr_fn="match_rms_adamw"),
        optim.AdamW(other_weights, rate, (momentum, beta2), weight_decay=weight_decay, fused=True),
    ]
