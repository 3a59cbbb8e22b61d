"""Δ over a set of instruments, and how well one stochastic matrix explains each second phase."""

from collections.abc import Sequence

import torch
from torch import Tensor

from backflow.protocol.divergences import Divergence
from backflow.store.studies import CHANNELS, FITS, MAPS
from backflow.store.tables import ParquetTable
from backflow.studies.channel import fit_channel
from backflow.studies.jobs import TomographyJob
from backflow.studies.study import Rows, Study
from backflow.studies.two_time_map import compute_two_time_map


class TomographyStudy(Study[TomographyJob]):
    def compute_unit(self, table: ParquetTable, index: int) -> list[tuple[ParquetTable, Rows]]:
        options, sampler = self.job.options, self.task.build_sampler(self.job.common.regime.k)
        slices = compute_two_time_map(self.witness, sampler, index, options.first, options.second, self.witness.breaks)
        channels, maps = [], []
        for part in slices:
            fits = compute_residuals(list(part.before.values()), list(part.after.values()), self.metric)
            channels += [{"condition": part.condition, "second": part.second} | fit for fit in fits]
            maps += part.compute_distances(self.metric)
        return [(CHANNELS, channels), (MAPS, maps)]


def compute_residuals(before: Sequence[Tensor], after: Sequence[Tensor], metric: Divergence) -> Rows:
    """Fit on the first half of the examples, and return the mean distance from Λ's output to `after` on the second."""
    half = len(before[0]) // 2
    train_pairs = [(earlier[:half], later[:half]) for earlier, later in zip(before, after, strict=True)]
    joint = fit_channel(*(torch.cat(side).numpy() for side in zip(*train_pairs, strict=True)))
    separate = [fit_channel(earlier.numpy(), later.numpy()) for earlier, later in train_pairs]
    identity = joint._replace(matrix=torch.eye(len(joint.matrix), dtype=torch.float64).numpy(), excess=0.0)
    rows = []
    for fit, channels in zip(FITS, ([identity] * len(before), [joint] * len(before), separate), strict=True):
        errors = [
            metric(earlier[half:] @ torch.from_numpy(channel.matrix), later[half:])
            for earlier, later, channel in zip(before, after, channels, strict=True)
        ]
        excess = max(channel.excess for channel in channels)
        rows.append({"fit": fit, "residual": torch.cat(errors).mean().item(), "excess": excess})
    return rows
