"""Small models, batches and optimizers for the library's tests."""

import inspect

import torch
from torch import nn, optim
from torch.nn import functional

INPUT_COUNT, CLASS_COUNT = 5, 3


def make_network(dtype=torch.float64, seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(INPUT_COUNT, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.2), nn.Linear(6, CLASS_COUNT)
    return nn.Sequential(*layers).to(dtype)


def make_batch(generator=None, dtype=torch.float64, size=8):
    x = torch.randn(size, INPUT_COUNT, generator=generator, dtype=torch.float64)
    return x.to(dtype), x[:, :CLASS_COUNT].argmax(1)


def make_draw(batch_factory=make_batch, k=2):
    return lambda generator: tuple([batch_factory(generator) for _ in range(k)] for _ in range(3))


def make_probe(dtype=torch.float64):
    return make_batch(torch.Generator().manual_seed(99), dtype, size=12)[0]


def cross_entropy(model, pair):
    return functional.cross_entropy(model(pair[0]), pair[1])


def train_model(model, optimizers, batches, loss=cross_entropy):
    for batch in batches:
        model.zero_grad()
        loss(model, batch).backward()
        for optimizer in optimizers:
            optimizer.step()


def make_momentum_sgd(model):
    return optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


class TokenModel(nn.Module):
    """A language model whose output layer is tied to its embedding."""

    def __init__(self, vocabulary_size=7, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(vocabulary_size, 4, sparse=sparse, dtype=torch.float64)
        self.head = nn.Linear(4, vocabulary_size, dtype=torch.float64)
        if not sparse:
            self.head.weight = self.embedding.weight

    def forward(self, input_ids, attention_mask=None):
        return self.head(self.embedding(input_ids).cumsum(1).tanh())


def make_token_batch(generator=None, size=4):
    tokens = torch.randint(7, (size, 6), generator=generator)
    return tokens[:, :-1], tokens[:, 1:]


def token_loss(model, pair):
    return functional.cross_entropy(model(pair[0]).transpose(1, 2), pair[1])


# Discovered by introspection, so that optimizers added to torch are tested too.
TORCH_OPTIMIZERS = sorted(
    name
    for name, optimizer_type in vars(optim).items()
    if inspect.isclass(optimizer_type)
    and issubclass(optimizer_type, optim.Optimizer)
    and name not in ("Optimizer", "LBFGS")
)


def make_torch_optimizer(name, model):
    """Build the optimizer with all optional state enabled, over the parameters that it supports."""
    options = {
        "SGD": {"momentum": 0.9, "dampening": 0.1},
        "RMSprop": {"momentum": 0.5, "centered": True},
        "Adam": {"amsgrad": True},
        "Adagrad": {"initial_accumulator_value": 0.3, "lr_decay": 0.1},
        "ASGD": {"t0": 1},
    }.get(name, {})
    weights = list(model.parameters())
    if name == "Muon":
        weights = [weight for weight in weights if weight.ndim == 2]
    if name == "SparseAdam":
        weights = [model.embedding.weight]
    return getattr(optim, name)(weights, lr=0.02, **options)
