"""Choosing between the eager and the static engine, with a fallback to the eager one."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Literal

from backflow.engine.eager import EagerEngine
from backflow.engine.graphs import CaptureError
from backflow.engine.replica import BuildUpdate
from backflow.engine.static import StaticEngine
from backflow.engine.witness import WitnessEngine
from backflow.logs import get_logger

logger = get_logger(__name__)


@dataclass
class EngineSelector:
    """One job's choice. The static engine is compared with the eager one on the first seed."""

    name: Literal["auto", "eager", "static"]
    max_replicas: int | None
    is_verified: bool = False

    def try_static(self, subject: str, verify: Callable[[], object]) -> bool:
        """Whether `subject` should run on the static engine: it is selected, and `verify` does not raise."""
        if self.name != "static":
            return False
        try:
            verify()
        except Exception as error:  # an error that is not due to the capture recurs on the eager engine
            cause = error if isinstance(error, CaptureError) else f"{type(error).__name__}: {error}"
            logger.warning(f"Using engine=eager for {subject}: {str(cause).splitlines()[0].rstrip('.')}.")
            return False
        return True

    @contextmanager
    def open_engine(self, eager: EagerEngine, build_update: BuildUpdate) -> Iterator[WitnessEngine]:
        with closing(StaticEngine(eager, build_update, self.max_replicas)) as static:
            if self.is_verified or self.try_static("the repeats", static.verify):
                self.is_verified = True
                yield static
                return
        self.name = "eager"
        yield eager
