"""Each CPU implementation against PyTorch's layer: outputs and every gradient."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from backflow.engine.batchnorm_folding import find_foldable_pairs
from backflow.engine.cpu import matmul, winograd
from backflow.engine.cpu.dispatch import tune_model
from backflow.vision import backbones


def relative_error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


def compute_output_and_gradients(function, *inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*inputs)
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.dtype)
    return [output.detach(), *torch.autograd.grad(output, inputs, weights)]


def assert_equivalent(function, reference, *inputs):
    expected = compute_output_and_gradients(reference, *(tensor.double() for tensor in inputs))
    for dtype, tolerance in ((torch.float64, 1e-13), (torch.float32, 1e-5)):
        actual = compute_output_and_gradients(function, *(tensor.to(dtype) for tensor in inputs))
        assert [tensor.shape for tensor in actual] == [tensor.shape for tensor in expected]
        assert max(map(relative_error, actual, expected)) < tolerance


@pytest.mark.parametrize("shape", [(300,), (4, 300), (5, 40, 300)])
@pytest.mark.parametrize("has_bias", [True, False])
def test_linear(shape, has_bias):
    torch.manual_seed(0)
    inputs = [torch.randn(shape), torch.randn(300, 100).T, torch.randn(100)]
    assert_equivalent(matmul.linear, functional.linear, *inputs[: 2 + has_bias])


@pytest.mark.parametrize("groups", [1, 2, 64])
@pytest.mark.parametrize("size", [(1, 1), (2, 2), (1, 2), (3, 2), (4, 4)])
def test_convolutions_on_small_maps(size, groups):
    torch.manual_seed(0)
    x = torch.randn(3, 64, *size).contiguous(memory_format=torch.channels_last)
    for kernel, padding in [((1, 1), (0, 0)), ((1, 1), (1, 1)), ((3, 3), (1, 1)), ((3, 3), (2, 1)), ((5, 3), (2, 1))]:
        for stride in [(1, 1), (2, 2)]:
            options = {"stride": stride, "padding": padding, "groups": groups}
            assert_equivalent(
                lambda *inputs, options=options: matmul.conv2d(*inputs, **options),
                lambda *inputs, options=options: functional.conv2d(*inputs, **options),
                x,
                torch.randn(64, 64 // groups, *kernel),
                torch.randn(64),
            )


@pytest.mark.parametrize(("count", "side"), [(256, 4), (64, 8)])
def test_winograd(count, side):
    torch.manual_seed(0)
    x, weight = torch.randn(count, 128, side, side), torch.randn(136, 128, 3, 3)
    assert winograd.should_use_winograd(x, weight)
    assert_equivalent(
        lambda *inputs: matmul.conv2d(*inputs, (1, 1), (1, 1), 1),
        lambda *inputs: functional.conv2d(*inputs, padding=1),
        x.contiguous(memory_format=torch.channels_last),
        weight,
        torch.randn(136),
    )


class MixedPairs(nn.Module):
    """One pair that may be folded, and several that may not."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(3, 3, 3, padding=1) for _ in range(6))
        self.norms = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(5))
        self.convs[4].register_forward_hook(lambda module, inputs, output: output + 1)

    def forward(self, x):
        x = self.norms[0](self.convs[0](x))
        shortcut = self.convs[1](x)
        x = self.norms[1](shortcut) + shortcut
        x = self.norms[2](self.convs[2](x)) + self.norms[2](x)
        x = self.convs[3](x)
        x = self.norms[3](x if self.training else 2 * x)
        return functional.adaptive_avg_pool2d(self.convs[5](self.norms[4](self.convs[4](x))), 1).flatten(1)


class Untraceable(MixedPairs):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def test_only_exclusive_pairs_are_folded():
    assert find_foldable_pairs(MixedPairs()) == {("convs.0", "norms.0")}
    assert find_foldable_pairs(Untraceable()) == set()
    assert len(find_foldable_pairs(backbones.mobilenetv2(10))) == 52


def build_attention():
    layer = nn.TransformerEncoderLayer(512, 4, 64, dropout=0, batch_first=True)
    return nn.Sequential(nn.Flatten(), nn.Unflatten(1, (6, 512)), layer, nn.Flatten())


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("build", [MixedPairs, Untraceable, build_attention])
def test_tuned_model_has_same_outputs_and_gradients(build, training):
    torch.manual_seed(0)
    untuned = build()
    x = torch.randn(8, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    untuned(x)  # updates the running statistics
    tuned = tune_model(copy.deepcopy(untuned))
    results = []
    for model in (untuned.double(), tuned):
        output = model.train(training)(x.to(next(model.parameters()).dtype))
        (output * torch.linspace(-1, 2, output.numel()).view_as(output)).sum().backward()
        gradient = torch.cat([weight.grad.flatten() for weight in model.parameters()])
        results.append([output.detach(), gradient, torch.cat([v.flatten() for v in model.state_dict().values()])])
    assert max(map(relative_error, results[1], results[0])) < 1e-4


def test_inplace_activation_keeps_gradient_channels_last():
    x = torch.randn(4, 64, 4, 4).contiguous(memory_format=torch.channels_last).requires_grad_()
    weight = torch.randn(64, 64, 1, 1)
    output = matmul.conv2d(x, weight, None, (1, 1), (0, 0), 1).relu_()
    assert type(output.grad_fn).__name__ == "ReluBackward0"  # a view would copy the gradient
    actual, expected = (
        torch.autograd.grad(y.square().sum(), x)[0] for y in (output, functional.conv2d(x, weight).relu())
    )
    assert actual.is_contiguous(memory_format=torch.channels_last)
    assert relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize("is_tuned", [True, False])
def test_job_uses_tuned_layers_only_if_enabled(run_job, monkeypatch, is_tuned):
    calls, conv2d = [], matmul.conv2d
    monkeypatch.setattr(matmul, "conv2d", lambda *arguments: calls.append(1) or conv2d(*arguments))
    run_job("model=smallcnn", "stage=init", "repeats=1", "regime.k=1", f"tuned={is_tuned}")
    assert bool(calls) == is_tuned


def test_deep_copy_of_tuned_model_uses_its_own_weights():
    original = tune_model(backbones.smallcnn(4, batchnorm=True)).eval()
    duplicate, images = copy.deepcopy(original), torch.randn(2, 3, 32, 32)
    expected = original(images)
    for weight in original.parameters():
        nn.init.zeros_(weight)
    assert torch.equal(duplicate(images), expected)
