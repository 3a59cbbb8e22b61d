"""The first-order prediction of Δ, compared with the measured Δ."""

from collections.abc import Sequence

from backflow.engine.eager import EagerTrainer
from backflow.engine.snapshots import Snapshot
from backflow.engine.witness import Witness
from backflow.protocol.divergences import Divergence
from backflow.store.studies import LINEAR_PREDICTORS, PREDICTIONS
from backflow.store.tables import ParquetTable
from backflow.studies.jobs import LinearisedJob
from backflow.studies.jvp import StateDifference, Tangent, propagate_tangents
from backflow.studies.study import Rows, Study


class LinearisedStudy(Study[LinearisedJob]):
    needs_torch_layers = True

    def compute_unit(self, table: ParquetTable, index: int) -> list[tuple[ParquetTable, Rows]]:
        return [(PREDICTIONS, predict_deltas(self.witness, index, self.job.options.scales, self.metric))]


def predict_deltas(witness: Witness, repeat: int, scales: Sequence[float], metric: Divergence) -> Rows:
    """Run a repeat of the witness with the branches' difference after the break multiplied by each of `scales`.

    Only B is linearised: D1 is measured, and the predicted D2 is read from the network at the predicted weights.
    """
    trainer, probe = witness.trainer, witness.probe.subsample(witness.seed, repeat, "probe")
    assert isinstance(trainer, EagerTrainer)
    (optimizer,) = trainer.optimizers
    a, a_prime, b = witness.sample_phases(repeat)
    pair = trainer.advance(witness.start, a), trainer.advance(witness.start, a_prime)

    def compute_distances(reference: Snapshot, others: Sequence[Snapshot]) -> list[float]:
        expected = probe.predict_proba(trainer, reference)
        return [metric(expected, probe.predict_proba(trainer, other)).mean().item() for other in others]

    rows = []
    for condition, state_break in witness.breaks.items():
        own, other = witness.run_branches(pair, [], state_break)
        difference = StateDifference.from_snapshots(trainer, own, other)
        tangents = (
            Tangent(difference, optimizer),
            Tangent(difference._replace(momenta={}), optimizer),
            Tangent(difference, optimizer, curvature=False),
        )
        end, clipped = propagate_tangents(trainer, own, b, tangents)
        for scale in scales:
            start = difference.add_to(trainer, own, scale)
            (d1,) = compute_distances(own, [start])
            predicted = [StateDifference(tangent.weights, {}).add_to(trainer, end, scale) for tangent in tangents]
            d2, *predicted_d2s = compute_distances(end, [trainer.advance(start, b, keep_states=False), *predicted])
            measured = {"condition": condition, "scale": scale, "d1": d1, "d2": d2, "delta": d2 - d1}
            rows += [
                measured | {"predictor": name, "predicted": value - d1, "clipped_steps": clipped}
                for name, value in zip(LINEAR_PREDICTORS, predicted_d2s, strict=True)
            ]
    return rows
