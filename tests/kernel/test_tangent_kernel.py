"""Tangent kernels against explicit Jacobians and a reference implementation of feedback alignment."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.func import functional_call, jacrev
from torch.utils._python_dispatch import TorchDispatchMode

from backflow import BackflowError
from backflow.kernel import tangent_kernel, tangent_operator
from backflow.kernel.sequential import POINTWISE
from backflow.kernel.training import Perceptron, train_network

N = 6


def sample_normal(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def build_seeded(factory):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return factory().double()


def build_mlp(activation=nn.ReLU, bias=True, sizes=(5, 7, 8, 3)):
    layers = [part for pair in itertools.pairwise(sizes) for part in (nn.Linear(*pair, bias), activation())]
    return nn.Sequential(*layers[:-1])


@pytest.fixture(params=["sequential", "traced"])
def wrap_model(request):
    """Select the code path: a plain `Sequential` takes the fast path, and a nested one is traced."""
    return nn.Sequential if request.param == "traced" else lambda model: model


def compute_reference_kernel(model, x):
    trainable = {name: value.detach() for name, value in model.named_parameters() if value.requires_grad}
    with torch.random.fork_rng(devices=[]):
        parts = jacrev(lambda values: functional_call(model, values, (x.clone(),)).flatten())(trainable)
    matrix = torch.cat([part.reshape(len(part), -1) for part in parts.values()], 1)
    return matrix @ matrix.T


class CustomForward(nn.Module):
    def __init__(self, forward_fn):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 3)
        self.scale, self.forward_fn = nn.Parameter(torch.tensor(0.7)), forward_fn

    def forward(self, x):
        return self.head(self.forward_fn(self, x).tanh())


def build_tied_language_model():
    model = nn.Sequential(nn.Embedding(4, 5), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 4))
    model[3].weight = model[0].weight
    return model


def build_partly_frozen_mlp():
    model = build_mlp()
    model[0].weight.requires_grad_(False)
    model[2].bias.requires_grad_(False)
    return model


def build_hooked_mlp():
    model = build_mlp()
    model[2].register_forward_hook(lambda _, __, result: 2 * result)
    return model


def apply_no_grad_gate(model, x):
    with torch.no_grad():
        gate = model.first(x).sigmoid()
    return gate * model.first(x)


def build_batchnorm():
    return nn.BatchNorm1d(4, track_running_stats=False)


linear, ROWS, TOKENS = nn.functional.linear, sample_normal(N, 5), sample_normal(N, 3, 5)
CASES = {
    **{
        activation.__name__: (lambda activation=activation: build_mlp(activation), ROWS)
        for activation in (*POINTWISE, nn.Mish, nn.Identity)
    },
    "no biases": (lambda: build_mlp(bias=False), ROWS),
    "in place": (lambda: nn.Sequential(nn.ReLU(True), build_mlp(lambda: nn.ReLU(True))), ROWS),
    "one output": (lambda: nn.Sequential(build_mlp(sizes=(5, 4, 1)), nn.Flatten(0)), ROWS),
    "one example": (build_mlp, ROWS[:1]),
    "one layer": (lambda: build_mlp(sizes=(5, 3)), ROWS),
    "in place, in a Sequential": (lambda: build_mlp(lambda: nn.SiLU(True)), ROWS),
    "hooked": (build_hooked_mlp, ROWS),
    "softmax between": (lambda: build_mlp(lambda: nn.Softmax(1)), ROWS),
    "repeated in a Sequential": (lambda: nn.Sequential(*[nn.Linear(5, 5), nn.Tanh()] * 2, nn.Linear(5, 2)), ROWS),
    "frozen": (build_partly_frozen_mlp, ROWS),
    "dropout": (lambda: nn.Sequential(build_mlp(nn.Dropout), nn.LayerNorm(3)), ROWS),
    "layer norm": (lambda: nn.Sequential(nn.Linear(5, 5), nn.LayerNorm(5), build_mlp(nn.PReLU)), ROWS),
    "batch statistics": (lambda: nn.Sequential(nn.Linear(5, 4), build_batchnorm(), nn.Tanh(), nn.Linear(4, 2)), ROWS),
    "weight norm": (lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(5, 5)), build_mlp()), ROWS),
    "convolution": (lambda: nn.Sequential(nn.Conv1d(3, 5, 5), nn.Flatten(), build_mlp()), TOKENS),
    "tokens": (build_mlp, TOKENS),
    "transformer": (lambda: nn.TransformerEncoderLayer(5, 1, 6, 0.0, batch_first=True), TOKENS),
    "tied embedding": (build_tied_language_model, torch.arange(2 * N).view(N, 2) % 4),
    "layer used twice": (lambda: CustomForward(lambda m, x: m.first(m.first(x).tanh())), ROWS),
    "weight with two biases": (
        lambda: CustomForward(lambda m, x: linear(m.first(x), m.first.weight, m.second.bias)),
        ROWS,
    ),
    "weight used directly": (lambda: CustomForward(lambda m, x: m.scale * m.first(x) @ m.first.weight), ROWS),
    "unused result": (lambda: CustomForward(lambda m, x: (m.first(x), m.second(x))[1]), ROWS),
    "no_grad inside": (lambda: CustomForward(apply_no_grad_gate), ROWS),
    "examples reordered": (lambda: CustomForward(lambda m, x: m.first(x.flip(0)).flip(0)), ROWS),
    "tokens first": (lambda: CustomForward(lambda m, x: m.first(x.transpose(0, 1)).transpose(0, 1)), TOKENS),
    "one row shared by all examples": (lambda: CustomForward(lambda m, x: x + m.first(x.mean(0))), ROWS),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("case", CASES)
def test_kernel_and_products_match_torch_func_jacobians(case):
    factory, x = CASES[case]
    model = build_seeded(factory)
    expected = compute_reference_kernel(model, x)
    torch.testing.assert_close(tangent_kernel(model, x), expected, rtol=0, atol=1e-10)
    vector = sample_normal(len(expected))
    torch.testing.assert_close(tangent_operator(model, x) @ vector, expected @ vector, rtol=0, atol=1e-10)


def test_float32_fast_matmul_matches_float64(wrap_model):
    model, x = wrap_model(build_seeded(lambda: build_mlp(nn.Tanh, sizes=(5, 300, 200, 4)))), sample_normal(150, 5)
    expected = tangent_kernel(model, x).float()
    torch.testing.assert_close(tangent_kernel(model.float(), x.float()), expected, rtol=0, atol=1e-5 * expected.max())


def test_model_input_and_rng_state_are_preserved():
    model = build_seeded(
        lambda: nn.Sequential(nn.ReLU(True), nn.Linear(5, 5), nn.BatchNorm1d(5), build_mlp(nn.Dropout))
    )
    initial_state, x, random_state = copy.deepcopy(model.state_dict()), ROWS.clone(), torch.get_rng_state()
    kernel = tangent_kernel(model, x)
    torch.testing.assert_close(model.state_dict(), initial_state, rtol=0, atol=0)
    assert torch.equal(x, ROWS) and torch.equal(torch.get_rng_state(), random_state)
    assert model.training and all(parameter.grad is None for parameter in model.parameters())
    assert not kernel.requires_grad
    with torch.inference_mode():
        assert torch.equal(tangent_kernel(model, ROWS.clone()), kernel)


class MaxNumelRecorder(TorchDispatchMode):
    max_numel = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.max_numel = max(self.max_numel, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_products_allocate_neither_jacobian_nor_kernel(dtype, wrap_model):
    example_count, width, output_count = 500, 40, 3
    model, x = (
        build_seeded(lambda: build_mlp(sizes=(5, width, width, output_count))).to(dtype),
        sample_normal(example_count, 5).to(dtype),
    )
    with MaxNumelRecorder() as recorder:
        tangent_operator(wrap_model(model), x) @ torch.ones(example_count, output_count, dtype=dtype)
    assert recorder.max_numel <= example_count * width * (output_count + 1)


def apply_feedback_step(weights, biases, feedback, x, y, lr, activation, slope):
    """Apply Lillicrap's rule explicitly. Return the residual before the step, and the new weights and biases."""
    inputs, preactivations = [x], []
    for weight, bias in zip(weights, biases, strict=True):
        preactivations.append(inputs[-1] @ weight.T + bias)
        inputs.append(activation(preactivations[-1]))
    residual = error = preactivations[-1] - y
    weights, biases = list(weights), list(biases)
    for layer in reversed(range(len(weights))):
        weights[layer] = weights[layer] - lr / len(x) * error.T @ inputs[layer]
        biases[layer] = biases[layer] - lr / len(x) * error.sum(0)
        if layer:
            error = (error @ feedback[layer - 1]) * slope(preactivations[layer - 1])
    return residual, weights, biases


def test_feedback_kernel_predicts_small_step(wrap_model):
    model, y, lr = build_seeded(lambda: build_mlp(nn.Tanh)), sample_normal(N, 3, seed=1), 1e-7
    weights, biases = ([getattr(layer, name).detach() for layer in model[::2]] for name in ("weight", "bias"))
    feedback = [sample_normal(*weight.shape, seed=2) for weight in weights[1:]]
    step_arguments = (feedback, ROWS, y, lr, torch.tanh, lambda preactivations: preactivations.cosh() ** -2)
    residual, *updated = apply_feedback_step(weights, biases, *step_arguments)
    velocity = (residual - apply_feedback_step(*updated, *step_arguments)[0]).flatten() * N / lr
    kernel = tangent_kernel(wrap_model(model), ROWS, feedback=feedback)
    torch.testing.assert_close(kernel @ residual.flatten(), velocity, rtol=0, atol=1e-5)
    for incorrect_kernel in (kernel.T, tangent_kernel(model, ROWS)):
        assert (incorrect_kernel @ residual.flatten() - velocity).abs().max() > 0.1


@pytest.mark.parametrize("first_layer", [0, 1])
def test_feedback_equal_to_weights_gives_backpropagation_kernel(first_layer, wrap_model):
    model = build_seeded(lambda: build_mlp(nn.GELU))
    kernel = tangent_kernel(wrap_model(model), ROWS, feedback=[layer.weight for layer in model[::2]][first_layer:])
    torch.testing.assert_close(kernel, compute_reference_kernel(model, ROWS), rtol=0, atol=1e-10)


@pytest.fixture
def net():
    return Perceptron.from_seed(ROWS, width=7, depth=2, output_count=3, seed=0)


def to_module(net):
    model = build_seeded(lambda: build_mlp(bias=False, sizes=(5, 7, 7, 3)))
    model.load_state_dict(dict(zip(model.state_dict(), net.weights, strict=True)))
    return model


def test_perceptron_kernels_match_equivalent_module(net):
    model = to_module(net)
    torch.testing.assert_close(net.drop_feedback().linearise()[1].to_dense(), compute_reference_kernel(model, ROWS))
    torch.testing.assert_close(net.linearise()[1].to_dense(), tangent_kernel(nn.Sequential(model), ROWS, net.feedback))
    torch.testing.assert_close(net.linearise()[1].to_dense(2), net.linearise()[1].to_dense()[:6])


def test_training_matches_torch_sgd_and_reference_feedback_rule(net):
    y, lr, model, weights = sample_normal(N, 3, seed=1), 0.05, to_module(net), net.weights
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for _, bp_state, fa_state in zip(
        range(8), train_network(net.drop_feedback(), y, lr), train_network(net, y, lr), strict=False
    ):
        optimizer.zero_grad()
        torch.testing.assert_close(bp_state.residual, model(ROWS) - y)
        ((model(ROWS) - y).square().sum() / (2 * N)).backward()
        optimizer.step()
        residual, weights, _ = apply_feedback_step(
            weights, [0] * 3, net.feedback, ROWS, y, lr, torch.relu, lambda z: z > 0
        )
        torch.testing.assert_close(fa_state.residual, residual)


def test_feedback_equal_to_weights_gives_backpropagation_step(net):
    def get_updated_weights(net):
        run = train_network(net, sample_normal(N, 3), 0.05)
        return next(run) and next(run).net.weights

    torch.testing.assert_close(
        get_updated_weights(Perceptron(net.weights, net.weights[1:], ROWS)), get_updated_weights(net.drop_feedback())
    )
    assert not torch.allclose(get_updated_weights(net)[0], get_updated_weights(net.drop_feedback())[0])


@pytest.mark.parametrize(
    ("factory", "feedback", "message"),
    [
        (
            build_mlp,
            [sample_normal(7, 8), sample_normal(8, 3)],
            r"with or without the first: \[\(7, 5\), \(8, 7\), \(3, 8\)\]",
        ),
        (build_mlp, [], "feedback has the shapes"),
        (
            lambda: build_mlp(nn.PReLU),
            [sample_normal(8, 7), sample_normal(3, 8)],
            "does not hold for 1.weight, 3.weight",
        ),
        (lambda: build_mlp().requires_grad_(False), None, "no trainable parameter"),
        (lambda: nn.LSTM(5, 2), None, "not a tuple"),
        (lambda: nn.Sequential(build_mlp(), nn.Flatten(0)), None, r"each of 6 examples, not the shape \(18,\)"),
    ],
)
def test_unsupported_model_or_feedback_is_rejected(factory, feedback, message):
    with pytest.raises(BackflowError, match=message):
        tangent_kernel(build_seeded(factory), ROWS, feedback)
