"""With `shared_dropout=false`, the second branch has its own dropout masks in every phase."""

import copy

import pytest
import torch
from torch import nn

from backflow.monitoring.sweep_status import read_requests
from backflow.protocol.rng import derive_seed, make_generator
from backflow.store.dataset_cache import read_images
from backflow.vision.sampler import ImageDataset, PhaseSampler


def build_dropout_model(classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(3072, 8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, classes))


def predict_after_each_phase(model, phases, probe, is_second_branch):
    optimizer, predictions = torch.optim.SGD(model.parameters(), 0.005, weight_decay=1e-4), []
    for name, batches in phases.items():
        for index, (inputs, labels) in enumerate(batches):
            seed = derive_seed(0, 0, name, index)
            torch.manual_seed(derive_seed(seed, "second branch") if is_second_branch else seed)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model.train()(inputs), labels).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        predictions.append(model.eval()(probe).softmax(-1).detach())
    return torch.stack(predictions)


@pytest.mark.parametrize("engine", ["eager", "static"])
def test_negative_control_is_nonzero_and_matches_plain_loop(run_job, engine):
    arguments = (f"model._target_={__name__}.build_dropout_model", "regime=negative", "regime.k=2", "dtype=float64")
    result = run_job(*arguments, "shared_dropout=false", "break=none", "metric=tv", f"engine={engine}", "device=cpu")
    ((job, *_),), _ = read_requests(result.out)
    model = build_dropout_model(4).double()
    model.load_state_dict({name: torch.tensor(x) for name, x in job.get_pretrain_job(0).checkpoint.read()[0].items()})
    images = ImageDataset(read_images(result.out, job.data), torch.device("cpu"), channels_last=False)
    a, _, b = PhaseSampler(images, job.common.regime, job.common.augment, 8, torch.float64)(
        make_generator(0, 0, "draw")
    )
    first, second = (
        predict_after_each_phase(copy.deepcopy(model), {"a": a, "b": b}, images.get_probe(16, torch.float64), is_second)
        for is_second in (False, True)
    )
    expected = ((first - second).abs().sum(-1).mean(-1) / 2).tolist()
    assert min(expected) > 1e-5
    assert result.rows.loc[0, ["d1", "d2"]].tolist() == pytest.approx(expected, rel=1e-8)
