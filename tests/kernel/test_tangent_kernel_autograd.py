"""Tangent kernels of models that `torch.func` cannot differentiate, against `backward()` on newly built models."""

import types

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from backflow import BackflowError
from backflow.kernel import tangent_kernel, tangent_operator

ROWS = torch.randn(4, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:.*torch.jit")


class Network(nn.Module):
    """`apply_body(model, hidden)` runs between two linear layers."""

    def __init__(self, apply_body):
        super().__init__()
        self.stem, self.body, self.other, self.head = (nn.Linear(5, size) for size in (5, 5, 5, 2))
        self.norm, self.embedding = nn.BatchNorm1d(5), nn.Embedding(2, 5, max_norm=0.5, sparse=True)
        nn.init.zeros_(self.norm.weight)
        self.cache = types.SimpleNamespace(history=[torch.ones(len(ROWS), 5)], call_count=0)
        self.generator, self.apply_body = torch.Generator().manual_seed(0), apply_body

    def forward(self, x):
        return self.head(self.apply_body(self, self.stem(x)).tanh())


class NumpySine(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(context, gradient):
        return torch.from_numpy(gradient.numpy() * context.saved_tensors[0].detach().cos().numpy())


class SingleUseSine(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.slopes = [x.cos()]
        return x.sin()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.slopes.pop()


class Recompute(torch.autograd.Function):
    """Accumulates its layer's gradients inside `backward`, as a reversible block does."""

    @staticmethod
    def forward(context, x, layer):
        context.x, context.layer = x.detach().requires_grad_(), layer
        return layer(x)

    @staticmethod
    def backward(context, gradient):
        with torch.enable_grad():
            context.layer(context.x).backward(gradient)
        return context.x.grad, None


def apply_recurrence(model, hidden):
    hidden = hidden + model.other(model.cache.history[-1].to(hidden)) * model.norm.bias.exp()
    model.cache.history.append(hidden.detach())
    return hidden


def apply_counter(model, hidden):
    model.cache.call_count += 1
    return model.norm.bias + hidden * model.cache.call_count + torch.rand(5, generator=model.generator)


def route_to_experts(model, hidden):
    result, is_selected = torch.zeros_like(hidden), hidden[:, 0] > hidden[:, 0].median()
    result[is_selected] = model.body(hidden[is_selected])
    result[:0] = model.other(hidden[:0])
    return result + hidden


def apply_gradient(model, hidden):
    return torch.autograd.grad(model.body(hidden).tanh().sum(), hidden, create_graph=True)[0]


def rescale_weight(model, hidden):
    model.body.weight.data.mul_(0.5)
    return model.body(hidden).mul_(2).add_(model.norm.bias).relu_()


def make_checkpointed(use_reentrant, activation=torch.sin):
    return lambda model, hidden: checkpoint(lambda x: activation(model.body(x)), hidden, use_reentrant=use_reentrant)


BODIES = {
    "recurrent state": apply_recurrence,
    "counter and generator": apply_counter,
    "checkpoint": make_checkpointed(False),
    "reentrant checkpoint": make_checkpointed(True),
    "custom function in a checkpoint": make_checkpointed(False, NumpySine.apply),
    "backward in NumPy": lambda model, hidden: NumpySine.apply(hidden + model.norm.bias),
    "backward that runs once": lambda model, hidden: SingleUseSine.apply(hidden),
    "nested backward": lambda model, hidden: Recompute.apply(hidden, model.body),
    "routing": route_to_experts,
    "branch on the batch": lambda model, hidden: hidden + model.norm.bias * (2 if hidden.std(0).max() > 0 else 1),
    "gradient in forward": apply_gradient,
    "jvp in forward": lambda model, hidden: torch.func.jvp(model.body, (hidden,), (hidden.cos(),))[1],
    "in-place weight update": rescale_weight,
    "BatchNorm with zero scale": lambda model, hidden: hidden + model.norm(hidden),
    "sparse gradient": lambda model, hidden: hidden + model.embedding((hidden[:, 0] > 0).long()),
}


def build_network(apply_body):
    torch.manual_seed(0)
    return Network(apply_body).double()


def compute_reference_kernel(build_model):
    rows = []
    for index in range(2 * len(ROWS)):
        model = build_model()
        model(ROWS).flatten()[index].backward()
        gradients = [torch.zeros_like(x) if x.grad is None else x.grad.to_dense() for x in model.parameters()]
        rows.append(torch.cat([gradient.flatten() for gradient in gradients]))
    return torch.stack(rows) @ torch.stack(rows).T


@pytest.mark.parametrize("name", BODIES)
def test_kernel_matches_backward_and_preserves_state(name):
    model, unused = build_network(BODIES[name]), build_network(BODIES[name])
    expected = compute_reference_kernel(lambda: build_network(BODIES[name]))
    torch.testing.assert_close(tangent_kernel(model, ROWS), expected, rtol=0, atol=1e-10)
    torch.testing.assert_close(tangent_operator(model, ROWS) @ expected[0], expected @ expected[0])
    assert all(parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), unused.state_dict(), rtol=0, atol=0)
    assert torch.equal(model(ROWS), unused(ROWS))


def build_mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 2)).double()


@pytest.mark.parametrize(
    "register_hook",
    [
        lambda model: model[0].weight.register_hook(lambda gradient: gradient * 3),
        lambda model: model[2].register_full_backward_hook(lambda _, gradients, __: (gradients[0] * 3,)),
    ],
)
def test_gradient_hooks_apply(register_hook):
    def build_model():
        register_hook(model := build_mlp())
        return model

    torch.testing.assert_close(tangent_kernel(build_model(), ROWS), compute_reference_kernel(build_model))


def test_scripted_model_keeps_its_buffers():
    def build_model():
        return nn.Sequential(build_mlp(), nn.BatchNorm1d(2).double())

    model = torch.jit.script(build_model())
    torch.testing.assert_close(tangent_kernel(model, ROWS), compute_reference_kernel(build_model))
    torch.testing.assert_close(model.state_dict(), build_model().state_dict(), rtol=0, atol=0)


def test_feedback_works_in_a_checkpoint_unless_it_is_reentrant():
    feedback = [torch.ones(5, 5), torch.ones(2, 5)]
    expected = tangent_kernel(build_network(lambda model, hidden: model.body(hidden).sin()), ROWS, feedback)
    torch.testing.assert_close(tangent_kernel(build_network(BODIES["checkpoint"]), ROWS, feedback), expected)
    with pytest.raises(BackflowError, match="feedback requires"):
        tangent_kernel(build_network(BODIES["reentrant checkpoint"]), ROWS, feedback)


def test_gradients_and_pending_backward_survive():
    model, unused = build_network(BODIES["reentrant checkpoint"]), build_network(BODIES["reentrant checkpoint"])
    for network in (model, unused):
        network(ROWS).sum().backward()
    loss = model(ROWS).sum()
    tangent_kernel(model, ROWS)
    loss.backward()
    assert torch.equal(model.body.weight.grad, 2 * unused.body.weight.grad)


def test_lazy_module_is_rejected_and_stays_uninitialised():
    model = nn.LazyLinear(2)
    with pytest.raises(BackflowError, match="lazy module"):
        tangent_kernel(model, ROWS.float())
    assert model.has_uninitialized_params()
