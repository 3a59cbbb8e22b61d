"""The protocol as a researcher would first write it: deep copies, torch.optim, and one whole run for each break.

It is the baseline in the benchmarks and the oracle in the tests, so it imports nothing from backflow.
"""

import copy

import torch
from torch import nn
from torch.nn import functional


def cross_entropy(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1])


def train_model(model, optimizers, batches, seeds, loss, clip, batchnorm):
    model.train()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.train(batchnorm == "batch")
            module.momentum = 0.0  # freezes the running statistics
    for batch, seed in zip(batches, seeds, strict=True):
        torch.manual_seed(seed)  # the same dropout masks in both branches
        model.zero_grad()
        loss(model, batch).backward()
        if clip is not None:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        for optimizer in optimizers:
            optimizer.step()


@torch.no_grad()
def predict_proba(model, probe):
    model.eval()
    return torch.cat([model(inputs) for inputs in probe]).double().softmax(-1)


def compute_distances(p, q):
    m = (p + q) / 2
    kl_p, kl_q = ((torch.xlogy(r, r) - torch.xlogy(r, m)).sum(-1) for r in (p, q))
    return {
        "tv": (0.5 * (p - q).abs().sum(-1)).mean().item(),
        "js": (0.5 * (kl_p + kl_q)).mean().item(),
        "hellinger": (0.5 * (p.sqrt() - q.sqrt()).norm(dim=-1)).mean().item(),
    }


def mix_states(first, second, break_name):
    """`mean` or `swap`, in place, on two optimizers."""
    for group_1, group_2 in zip(first.param_groups, second.param_groups, strict=True):
        for weight_1, weight_2 in zip(group_1["params"], group_2["params"], strict=True):
            state_1, state_2 = first.state[weight_1], second.state[weight_2]
            for key in state_1:
                if break_name == "swap":
                    state_1[key], state_2[key] = state_2[key], state_1[key]
                elif state_1[key] is not None:
                    state_1[key], state_2[key] = (state_1[key] + state_2[key]) / 2, (state_1[key] + state_2[key]) / 2


def run_break(
    model,
    build_optimizers,
    phases,
    probe,
    break_name,
    optimizers=None,
    seeds=None,
    loss=cross_entropy,
    clip=1.0,
    batchnorm="running",
):
    """One repeat under `break_name`. Returns {metric: (D1, D2)}.

    `build_optimizers(model)` builds a list of optimizers. The branches start from `optimizers`, or from new ones.
    `phases` are the batches of A, A′ and B, and `seeds` those of the dropout masks in A's steps and in B's.
    """
    a, a_prime, b = phases
    seeds_a, seeds_b = seeds or (range(len(a)), range(len(a), len(a) + len(b)))
    branches = []
    for batches in (a, a_prime):
        branch, branch_optimizers = copy.deepcopy((model, optimizers))
        branch_optimizers = branch_optimizers or build_optimizers(branch)
        train_model(branch, branch_optimizers, batches, seeds_a, loss, clip, batchnorm)
        branches.append((branch, branch_optimizers))
    d1 = compute_distances(*(predict_proba(branch, probe) for branch, _ in branches))

    if break_name == "reset":
        branches = [(branch, build_optimizers(branch)) for branch, _ in branches]
    elif break_name != "none":
        for first, second in zip(branches[0][1], branches[1][1], strict=True):
            mix_states(first, second, break_name)
    for branch, branch_optimizers in branches:
        train_model(branch, branch_optimizers, b, seeds_b, loss, clip, batchnorm)
    d2 = compute_distances(*(predict_proba(branch, probe) for branch, _ in branches))
    return {metric: (d1[metric], d2[metric]) for metric in d1}
