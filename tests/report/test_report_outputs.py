import io
import shutil
import subprocess

import matplotlib as mpl
import pandas as pd
import pytest
from rich.console import Console

from backflow.errors import BackflowError
from backflow.report import tables
from backflow.report.figures import style
from backflow.report.page import Table
from backflow.report.result_figure import plot_result
from backflow.report.terminal import print_verdicts
from backflow.stats.groups import summarise
from benchmarks.synthetic_shards import SyntheticGroup, make_job_group


def test_nine_figures_and_five_tables_of_paper_are_written(full_report):
    for suffix, magic in (("png", b"\x89PNG"), ("pdf", b"%PDF")):
        for name in [f"figure{number}_*" for number in range(1, 10)] + ["forest", "memory", "persistence", "compare"]:
            (path,) = (full_report / "figures").glob(f"{name}.{suffix}")
            assert path.read_bytes().startswith(magic)
    for suffix in ("csv", "tex"):
        names = sorted(path.name[:6] for path in (full_report / "summary").glob(f"table*.{suffix}"))
        assert names == [f"table{number}" for number in range(2, 7)]


def test_names_are_escaped_in_csv_and_latex(full_report, unescaped_name):
    groups = pd.read_csv(full_report / "summary" / "groups.csv")
    assert unescaped_name in set(groups["model"])
    assert "'=1+1" in set(groups["break"])
    latex = (full_report / "summary" / "table6_groups.tex").read_text()
    assert r"\_\textless{}b\textgreater{}50\%\_a\&b \$x\textasciicircum \$ [red]" in latex


def test_csv_escapes_only_formulas():
    frame = pd.DataFrame({"=name": ["-a", " @b", "c-d"], "number": [-1.5, 0.1, 2.0]})
    assert tables.format_csv(frame) == "'=name,number\n'-a,-1.5\n' @b,0.1\nc-d,2.0\n"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="no pdflatex on PATH")
def test_the_latex_compiles(full_report, tmp_path):
    names = pd.DataFrame({"name": ["[1]", "*", r"\undefined{", "a\n\nb", "#~|"]})
    parts = [path.read_text() for path in (full_report / "summary").glob("*.tex")]
    body = "".join([*parts, tables.format_latex(Table("names", "", names, {"a_b": "name"}))])
    preamble = r"\documentclass{article}\usepackage{booktabs,longtable}"
    (tmp_path / "all.tex").write_text(preamble + r"\begin{document}" + body + r"\end{document}")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "all.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
    assert result.returncode == 0, result.stdout


def test_names_are_escaped_in_legend(unescaped_name):
    with mpl.rc_context({"svg.fonttype": "none"}):
        figure, _ = style.make_panels(1)
        style.add_legend(figure, style.assign_styles([unescaped_name]))
        figure.savefig(svg := io.StringIO(), format="svg")
    assert ">_&lt;b&gt;50%_a&amp;b $x^$ [red]</text>" in svg.getvalue()


def test_terminal_shows_tv_and_escapes_control_characters(unescaped_name):
    rows = SyntheticGroup(make_job_group(model=unescaped_name + "\x1b[2J"), seeds=1, metrics=("js", "tv")).make_rows()
    print_verdicts(console := Console(record=True, width=200, file=io.StringIO()), summarise(rows))
    text = console.export_text()
    assert unescaped_name + r"\x1b[2J" in text
    assert f"{rows['tv_delta'].mean():+.4f}" in text
    assert "holds for that checkpoint alone" in text


@pytest.mark.parametrize(("with_curves", "panel_count"), [(False, 1), (True, 3)])
def test_plot_result_shows_estimates_and_preserves_rcparams(with_curves, panel_count):
    groups = [SyntheticGroup(make_job_group("none"), 0.03), SyntheticGroup(make_job_group("$^$"), -0.02)]
    rows, curves = pd.concat(group.make_rows() for group in groups), pd.concat(group.make_curves() for group in groups)
    before = dict(dict.items(mpl.rcParams))
    figure = plot_result(rows, curves if with_curves else curves[:0])
    assert dict(dict.items(mpl.rcParams)) == before
    assert len(figure.axes) == panel_count
    intervals = [list(lines.get_segments()[0][:, 0]) for lines in figure.axes[0].collections]
    assert intervals == summarise(rows)[["ci_low", "ci_high"]].to_numpy().tolist()


def test_plot_result_rejects_multiple_setups():
    rows = pd.concat([SyntheticGroup().make_rows(), SyntheticGroup(make_job_group(model="vgg11")).make_rows()])
    with pytest.raises(BackflowError, match="rows: expected one set-up, found 2"):
        plot_result(rows)
