"""The scripts in examples/ and the snippets in the docs run unmodified."""

import re
from pathlib import Path

import pandas as pd
import pytest

from backflow.aggregate import main as aggregate
from examples import training_loop


def run_first_snippet(page):
    text, namespace = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], namespace)
    return namespace


def test_library_docs_snippet_runs(capsys):
    namespace = run_first_snippet("library.md")
    assert re.search(r"none − mean .* positive", capsys.readouterr().out)
    # The case that docs/memory.md warns about: A′ adds noise to pixels that are always 0, where A's second moment is 0.
    arguments = (namespace["model"], namespace["optimizer"], namespace["draw"], namespace["x"][1500:])
    breaks = ["none", "mean_first_moment", "mean_second_moment"]
    rows = namespace["backflow"].measure(*arguments, warmup=20, repeats=1, breaks=breaks, metrics="tv").rows
    d2_none, d2_first_moment, d2_second_moment = rows["d2"]
    assert d2_first_moment > 10 * d2_none and d2_second_moment < 2 * d2_none


def test_kernel_docs_snippet_runs():
    namespace = run_first_snippet("kernel.md")
    assert namespace["kernel"].shape == (512, 512) and namespace["product"].shape == (10_000, 4)
    assert not namespace["aligned"].allclose(namespace["aligned"].T)


def test_training_loop_report_uses_runs_as_units(tmp_path):
    training_loop.main(["--runs=2", "--steps=20", "--every=10", "--repeats=2", f"--out={tmp_path}"])
    assert aggregate([f"out={tmp_path}"]) == 0
    groups = pd.read_csv(tmp_path / "summary" / "groups.csv")
    assert set(zip(groups["step"], groups["seeds"], groups["n"], strict=True)) == {(10, 2, 4), (20, 2, 4)}
    assert (tmp_path / "figures" / "training.png").exists()
    assert "Along training" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.fixture
def language_model():
    pytest.importorskip("transformers")
    from examples import language_model

    return language_model


@pytest.mark.slow  # downloads distilgpt2
def test_language_model_example_at_minimum_size(language_model):
    rows = language_model.main(["--steps=1", "--repeats=1", "--k=1", "--batch-size=1", "--probe=2"]).rows
    deltas = rows[rows["metric"] == "tv"].set_index("break")["delta"]
    assert deltas["none"] > deltas["mean"]


@pytest.mark.slow
def test_language_model_example_at_default_size(language_model):
    effects = language_model.main([]).effects
    assert effects.set_index("metric")["verdict"]["tv"] == "positive"
