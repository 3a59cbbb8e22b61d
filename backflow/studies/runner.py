"""The runner of a study job: for each seed, the missing units, saved as they finish."""

from pkgutil import resolve_name

import pandas as pd

from backflow.jobs.job import RunContext, check_unchanged
from backflow.jobs.pretrain_runner import BaseState, run_seeds
from backflow.jobs.progress import track_progress
from backflow.jobs.runtime import Runtime
from backflow.store.shards import GroupWriter
from backflow.store.start_hashes import get_start_hashes
from backflow.studies.jobs import StudyJob, hash_code


def run_study(job: StudyJob, context: RunContext) -> None:
    check_unchanged("A break or the metric", job.code, hash_code(job.common))
    runtime, study_class = Runtime(job, context), resolve_name(job.study_class)
    units, missing_units = job.list_units(), job.find_missing_units()
    writer = GroupWriter(job.out, job.group, job.common.model_dump(mode="json"))

    def measure_seed(base: BaseState) -> None:
        pending = missing_units[base.seed]
        tracker = track_progress(f"seed {base.seed}, {job.kind}", len(units), len(units) - len(pending))
        with runtime.open_witness(base.model, base.optimizers, base.seed) as witness, tracker as advance:
            study = study_class(job, runtime.task, witness)
            for unit_table, index in pending:
                for table, rows in study.compute_unit(unit_table, index):
                    writer.write(table, pd.DataFrame(rows).assign(**base.columns, metric=job.metric, repeat=index))
                advance()

    first_table, _ = units[0]  # later units may depend on its rows, and are stored in other tables
    start_hashes = get_start_hashes(first_table.read_rows(job.out, job.group.id))
    run_seeds(job, runtime, start_hashes, measure_seed, study_class.needs_torch_layers)
