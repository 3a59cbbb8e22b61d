"""The result printers of finished jobs, registered in `jobs.job.KINDS`."""

import pandas as pd

from backflow.jobs.witness_job import WitnessJob
from backflow.kernel.job import KernelJob
from backflow.logs import get_logger, make_console
from backflow.monitoring.sweep_status import read_requests
from backflow.report.kernel_terminal import describe_diverged, print_errors
from backflow.report.terminal import print_verdicts
from backflow.stats.groups import summarise
from backflow.stats.kernel import add_labels, summarise_errors
from backflow.store.kernel import GAPS
from backflow.store.shards import SHARDS, get_families
from backflow.store.tables import TableContents
from backflow.studies.jobs import StudyJob

logger = get_logger(__name__)


def print_witness_results(job: WitnessJob) -> None:
    shards, group_ids = SHARDS.read_all(job.out), {group.id for group in job.groups.values()}
    rows, console = shards.rows[shards.rows["group"].isin(group_ids)], make_console()
    # With the set-up's other groups, because a break's step size is compared with that of `none`.
    summary = summarise(shards.rows[shards.rows["setup"].isin(rows["setup"])], families=get_families(shards))
    print_verdicts(console, summary[summary["group"].isin(group_ids)])
    if _is_provisional(job, shards):
        console.print("These verdicts are provisional: the report tests them together with the results of other jobs.")
    _warn_about_bases(rows)
    for group in job.groups.values():
        logger.info(SHARDS.find_file(job.out, group.id))


def _warn_about_bases(rows: pd.DataFrame) -> None:
    for base in rows[rows.base_quality != "ok"].drop_duplicates("seed").sort_values("seed").to_dict("records"):
        is_underfit = base["base_quality"] == "underfit"
        problem = "is underfit: its training loss is near chance" if is_underfit else "is no better than chance"
        accuracy = f"{base['base_accuracy']:.1%} accurate"
        logger.warning("Warning: the base model of seed %d %s (%s).", base["seed"], problem, accuracy)


def _is_provisional(job: WitnessJob, shards: TableContents) -> bool:
    """Return whether a family of the job's groups has another stored group, or a group with unfinished work."""
    if shards.problems:  # the family of an unreadable shard is unknown
        return True
    stored_families, experiments = get_families(shards), shards.rows.groupby("group")["experiment"].first()
    families = {group_id: name or stored_families[group_id] for group_id, name in experiments.items()}

    def list_families(other: WitnessJob) -> set[str]:
        ids = [group.id for group in other.groups.values()]
        return {families.get(key, other.names["experiment"] or other.families.get(key, "")) for key in ids}

    own_families, own_ids = list_families(job), {group.id for group in job.groups.values()}
    if any(family in own_families for group_id, family in families.items() if group_id not in own_ids):
        return True
    jobs = [request.job for request in read_requests(job.out)[0] if isinstance(request.job, WitnessJob)]
    return any(own_families & list_families(other) and not other.is_done() for other in jobs)


def print_study_results(job: StudyJob) -> None:
    last_table, _ = job.list_units()[-1]
    _warn_about_bases(last_table.read_rows(job.out, job.group.id))
    logger.info(last_table.find_file(job.out, job.group.id))


def print_kernel_results(job: KernelJob) -> None:
    rows = add_labels(GAPS.read_rows(job.out, job.group))
    print_errors(make_console(), summarise_errors(rows))
    for message in describe_diverged(rows):
        logger.warning("Warning: %s", message)
    logger.info(GAPS.find_file(job.out, job.group))
