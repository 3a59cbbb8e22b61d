"""The static engine: several repeats in flight, each on a replica with its own stream and CUDA graphs."""

import copy
import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from backflow.engine.eager import EagerEngine
from backflow.engine.graphs import CaptureError
from backflow.engine.replica import BuildUpdate, Replica
from backflow.engine.witness import Witness
from backflow.protocol.engine import Reading, RepeatDistances, RepeatRequest
from backflow.protocol.state import list_parameters

DEFAULT_REPLICAS = 4  # on CUDA
MEMORY_SHARE = 0.5  # of the free GPU memory that the default replicas may take
RELATIVE_TOLERANCE = 1e-9  # both engines run the same kernels, so their distances are normally identical


class StaticEngine:
    """Replicas are built when a repeat needs one. The distances do not depend on their number."""

    def __init__(self, eager: EagerEngine, build_update: BuildUpdate, max_replicas: int | None = None) -> None:
        self._eager, self._build_update, self._max_replicas = eager, build_update, max_replicas
        self._replicas: list[Replica] = []

    def close(self) -> None:
        while self._replicas:
            self._replicas.pop().graphs.close()

    def verify(self) -> None:
        """Raise `CaptureError` unless one repeat under every break gives the eager engine's distances."""
        request = RepeatRequest(0, list(self._eager.witness.breaks))
        (expected,), (actual,) = self._eager.measure_repeats([request]), self.measure_repeats([request])
        for reading, distances in expected.items():
            for metric, value in distances.items():
                if reading.quantity != "update_ratio" and not math.isclose(
                    actual[reading][metric], value, rel_tol=RELATIVE_TOLERANCE
                ):
                    raise CaptureError(
                        f"{reading.quantity} of repeat 0 under break={reading.break_name} is "
                        f"{actual[reading][metric]:.12g} on the static engine and {value:.12g} on the eager engine"
                    )

    @contextmanager
    def activate_witness(self, index: int = 0) -> Iterator[Witness]:
        """The witness on one replica. All use of it must stay inside the block."""
        if index == len(self._replicas):
            self._replicas.append(self._build_replica())
        replica = self._replicas[index]
        with replica.graphs.activate():
            yield replace(self._eager.witness, trainer=replica, start=replica.start)

    def measure_repeats(self, requests: Iterable[RepeatRequest]) -> Iterator[RepeatDistances]:
        in_flight = deque[tuple[int, dict[Reading, Tensor]]]()
        # The learning rate is a constant of the captured step, so retries run eagerly.
        for is_retry, group in itertools.groupby(requests, lambda request: request.lr_scale != 1):
            if is_retry:
                yield from self._eager.measure_repeats(group)
                continue
            for position, request in enumerate(group):
                index = position % (self._max_replicas or 1)
                with self.activate_witness(index) as witness:
                    in_flight.append((index, witness.run_repeat(request.repeat, request.break_names, True, _always)))
                self._max_replicas = self._max_replicas or self._choose_replica_count()
                if len(in_flight) == self._max_replicas:
                    yield self._read_distances(*in_flight.popleft())
            while in_flight:
                yield self._read_distances(*in_flight.popleft())

    def _read_distances(self, index: int, readings: dict[Reading, Tensor]) -> RepeatDistances:
        with self.activate_witness(index) as witness:  # waits for this stream alone
            return witness.read_distances(readings)

    def _build_replica(self) -> Replica:
        witness = self._eager.witness
        step = witness.sample_phases(0)[0][0]
        witness.trainer.load_state(witness.start)
        update = self._build_update(copy.deepcopy(witness.trainer.model))
        copies = dict(zip(list_parameters(self._eager.optimizers), list_parameters(update.optimizers), strict=True))
        states = [{copies[key]: x for key, x in optimizer.state.items()} for optimizer in self._eager.optimizers]
        replica = Replica(update, states, step)
        if replica.graphs.device.type == "cuda":
            torch.cuda.synchronize(replica.graphs.device)  # `step` is freed here, and another stream reads it
        return replica

    def _choose_replica_count(self) -> int:
        """Called after the first replica's first repeat, when the reserved memory bounds what another one needs."""
        device = self._replicas[0].graphs.device
        if device.type != "cuda":
            return 1
        available = MEMORY_SHARE * torch.cuda.mem_get_info(device)[0]
        return min(DEFAULT_REPLICAS, 1 + int(available / torch.cuda.memory_reserved(device)))


def _always(_: Tensor) -> bool:
    return True
