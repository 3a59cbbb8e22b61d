import html
import importlib.metadata
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import pytest

from backflow.aggregate import aggregate, main
from backflow.errors import BackflowError
from backflow.report.analysis import WitnessAnalysis
from backflow.report.conclusions import build_warnings
from backflow.report.page import Section
from backflow.report.sections import curves, diagnostics
from backflow.report.sweep import build_sweep_part
from backflow.report.witness import build_witness_part
from backflow.store.shards import CURVES, DIAGNOSTICS, SHARDS, GroupWriter, get_versions
from backflow.store.tables import TableContents
from benchmarks.synthetic_shards import SyntheticGroup, make_job_group, make_library_group

ZERO_EFFECT = {"delta": 0, "d1": 0, "between": 0, "within": 0}


def read_page_text(out):
    """Return the page's visible text, after checking that neither it nor a table contains a NaN."""
    page = (out / "report.html").read_text()
    text = html.unescape(re.sub(r"<(script|style)>.*?</\1>|<[^>]*>", " ", page, flags=re.DOTALL))
    for content in [text, *(path.read_text() for path in (out / "summary").glob("[!.]*"))]:
        assert not re.search(r"\bnan\b|<NA>|\bNone\b", content.replace("NaN", "nan"))
    return text


def read_groups(out):
    return pd.read_csv(out / "summary" / "groups.csv")


def build_part(out, *groups):
    for group in groups:
        group.write(out)
    return build_witness_part(out, 0.01, None)


def test_report_starts_with_conclusions_and_compares_with_paper(full_report):
    text = read_page_text(full_report)
    assert text.index("The optimizer carries memory in") < text.index("Back-flow in each group")
    assert "has a half-life of" in text
    assert "regime.momentum=0 (paper: 0.9)" in text
    groups = read_groups(full_report).query("model == 'vgg11' and regime == 'standard' and metric == 'tv'")
    assert list(groups.loc[groups["break"] == "none", "n"]) == [20, 20]  # the ablation and its parent


def test_one_repeat_gives_a_mean_and_no_interval(tmp_path):
    synthetic = SyntheticGroup(seeds=1, repeats=1)
    synthetic.write(tmp_path, diagnostics=True, decay=0.9)
    assert main([f"out={tmp_path}"]) == 0
    (group,) = read_groups(tmp_path).to_dict("records")
    assert (group["mean"], group["verdict"]) == (pytest.approx(synthetic.make_rows()["delta"][0]), "inconclusive")
    text = read_page_text(tmp_path)
    assert "One repeat, so no interval" in text
    assert "has too few repeats for an estimate" in text
    assert "Not shown: the regression" in text


def test_all_zero_is_negligible(tmp_path):
    for name in ("none", "reset"):
        SyntheticGroup(make_job_group(name, regime="negative"), **ZERO_EFFECT).write(tmp_path)
    assert aggregate(tmp_path) == 0
    results = read_groups(tmp_path)[["ci_low", "ci_high", "q", "verdict"]]
    assert results.to_numpy().tolist() == [[0, 0, 1, "negligible"]] * 2
    assert "The negative control is exactly 0" in read_page_text(tmp_path)


def test_failed_repeats_are_reported(tmp_path):
    for name in ("none", "mean"):
        synthetic = SyntheticGroup(make_job_group(name))
        rows = synthetic.make_rows().assign(status="failed", d1=np.nan, d2=np.nan, delta=np.nan)
        GroupWriter(tmp_path, synthetic.group, {}).write(SHARDS, rows)
    assert aggregate(tmp_path) == 0
    assert "160 repeats excluded from the statistics" in read_page_text(tmp_path)
    assert list(read_groups(tmp_path)["n"]) == [0, 0]


def test_duplicate_shard_is_ignored_and_corrupt_shard_is_reported(tmp_path, capsys):
    shard = SyntheticGroup().write(tmp_path)
    shutil.copy(shard, shard.with_name("copy.parquet"))
    shard.with_name("truncated.parquet").write_bytes(shard.read_bytes()[:-50])
    assert aggregate(tmp_path) == 1
    assert list(read_groups(tmp_path)["n"]) == [80]
    assert "truncated.parquet is corrupt" in capsys.readouterr().err
    text = read_page_text(tmp_path)
    assert text.index("truncated.parquet is corrupt") < text.index("There is back-flow")


@pytest.mark.parametrize("name", ["", "absent"])
def test_empty_directory_raises_and_stays_empty(tmp_path, name):
    with pytest.raises(BackflowError, match="No shards in"):
        aggregate(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_invalid_option_is_named_in_error():
    with pytest.raises(BackflowError, match="margin=2"):
        main(["margin=2"])


def test_rerun_removes_stale_files_and_keeps_user_files(tmp_path, full_report):
    out = shutil.copytree(full_report, tmp_path / "out")
    (out / "figures" / "user.png").write_text("user file")
    for shard in (out / "shards").iterdir():
        shard.write_text("not Parquet")
    assert aggregate(out) == 1
    remaining = [path.name for name in ("figures", "summary") for path in (out / name).glob("[!.]*")]
    assert remaining == ["user.png"]
    assert "There are no results yet" in read_page_text(out)


def test_concurrent_commands_succeed_without_importing_torch(tmp_path):
    SyntheticGroup(make_library_group("net", None), run="a").write(tmp_path)
    command = [sys.executable, "-X", "importtime", "-m", "backflow.aggregate", f"out={tmp_path}"]
    with ThreadPoolExecutor() as threads:
        processes = list(threads.map(partial(subprocess.run, capture_output=True, text=True), [command, command]))
    for process in processes:
        stdout, stderr = process.stdout, process.stderr
        assert process.returncode == 0, stderr
        assert "amplifies" in stdout
        assert f"Report: {tmp_path / 'report.html'}" in stdout
        assert re.search(r"\| +scipy$", stderr, re.MULTILINE)
        assert not re.search(r"\| +torch$", stderr, re.MULTILINE)


def test_a_reset_alone_does_not_show_that_the_optimizer_carries_memory(tmp_path):
    groups = SyntheticGroup(delta=0.03), SyntheticGroup(make_job_group("reset"), -0.03)
    answer = " ".join(build_part(tmp_path, *groups).answer)
    assert "There is back-flow in 1 of 1 set-up" in answer
    assert "Whether the optimizer carries memory was not measured" in answer
    answer = " ".join(build_part(tmp_path, SyntheticGroup(make_job_group("mean"), delta=0.03)).answer)
    assert "did not show that the optimizer carries memory" in answer


def test_nonzero_control_gives_warning(tmp_path):
    part = build_part(tmp_path, SyntheticGroup(make_job_group(regime="negative"), delta=1e-3))
    assert "A negative control that is not exactly 0" in part.cautions[0]
    assert "exactly 0" not in " ".join(part.answer)


def test_steps_of_one_name_form_a_series(tmp_path):
    steps = [("a", 100), ("a", 20), ("a", 0), ("b", 0), ("b", 20), ("single", 0)]
    groups = [SyntheticGroup(make_library_group(name, step), step / 100, 2.0, run="r", seeds=1) for name, step in steps]
    part = build_part(tmp_path, *groups)
    (plot,) = next(section for section in part.sections if section.title == "Along training").figures
    first, second = plot.draw().axes
    assert (first.get_title(), second.get_title()) == ("a", "b")
    assert first.lines[0].get_xydata() == pytest.approx(np.array([[0, 0], [20, 0.2], [100, 1]]), abs=0.02)
    assert "holds for that checkpoint alone" in " ".join(part.answer)


def test_optimizers_share_a_panel_of_memory_curves(tmp_path):
    for model in "ab":
        for optimizer in "vwxyz":
            SyntheticGroup(make_job_group(model=model, optimizer=optimizer), repeats=2).write(tmp_path, decay=0.9)
    section = next(section for section in build_part(tmp_path).sections if section.title == "Memory duration")
    legends = [plot.draw().legends[0].get_texts() for plot in section.figures if plot.name.startswith("memory")]
    expected = [[f"{model} · {optimizer}" for optimizer in "vwxyz"] for model in "ab"]
    assert [[text.get_text() for text in legend] for legend in legends] == expected


def test_method_section_works_without_installed_distribution(tmp_path, monkeypatch, request):
    SyntheticGroup().write(tmp_path)
    find_distribution = importlib.metadata.Distribution.from_name

    def hide_backflow(name):
        if name == "backflow-sgd":
            raise importlib.metadata.PackageNotFoundError(name)
        return find_distribution(name)

    monkeypatch.setattr(importlib.metadata.Distribution, "from_name", hide_backflow)
    get_versions.cache_clear()
    request.addfinalizer(get_versions.cache_clear)
    sentence = build_part(tmp_path).sections[-1].sentences[-1]
    assert sentence.startswith("Analysed with backflow-sgd not installed, scipy ")


def test_unfinished_sweep_lists_missing_groups():
    states = [("a", "done", 8, ""), ("b", "failed", 2, "out of memory"), ("c", "missing", 0, "")]
    status = pd.DataFrame(states, columns=["label", "state", "done", "cause"]).assign(wanted=8, log="", command="run")
    assert build_sweep_part(TableContents(status)).cautions == [
        "The sweep is unfinished in 2 of its 3 groups.",
        "Failed: b (out of memory).",
        "Missing: c.",
        "To finish it: run",
    ]
    assert not build_sweep_part(TableContents(status[:1])).sections


@pytest.mark.parametrize("undefined", [np.nan, np.inf])
@pytest.mark.parametrize("fraction", [0.3, 1])
def test_non_finite_diagnostics_and_curve_values_are_treated_as_missing(tmp_path, undefined, fraction):
    for name in ("none", "mean"):
        SyntheticGroup(make_job_group(name), repeats=4).write(tmp_path, diagnostics=True, decay=0.9)
    shards, *tables = (table.read_all(tmp_path) for table in (SHARDS, DIAGNOSTICS, CURVES))
    masks = [(table.rows, np.random.default_rng(0).random(len(table.rows)) < fraction) for table in tables]
    masked = [rows.assign(value=rows["value"].mask(mask, undefined)) for rows, mask in masks]
    non_finite = WitnessAnalysis(shards, *masked, 0.01)
    absent = WitnessAnalysis(shards, *(rows[~mask] for rows, mask in masks), 0.01)
    for name in ("diagnostics", "curves", "half_lives"):
        pd.testing.assert_frame_equal(getattr(non_finite, name), getattr(absent, name))
    for build_section in (diagnostics.build_diagnostics, curves.build_curves):
        actual, expected = (build_section(analysis) or Section("") for analysis in (non_finite, absent))
        assert [plot.name for plot in actual.figures] == [plot.name for plot in expected.figures]
        for table, expected_table in zip(actual.tables, expected.tables, strict=True):
            pd.testing.assert_frame_equal(
                table.frame.reset_index(drop=True), expected_table.frame.reset_index(drop=True)
            )
    assert any("excluded from the curves or diagnostics" in caution for caution in build_warnings(non_finite))
    assert not list(build_warnings(absent))
