"""Rendering of a report's tables, figures and page."""

import base64
import io
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from backflow.report import tables
from backflow.report.figures.style import apply_style
from backflow.report.files import PAGE, replace_files
from backflow.report.page import Part, Plot

DPI = 200


def write_report(report: Part, out: Path) -> Path:
    """Write the report to `out`, and return the page's path. The caller must hold the report lock."""
    all_tables = [table for section in report.sections for table in section.tables]
    texts = {f"summary/{table.name}.csv": tables.format_csv(table.frame) for table in all_tables}
    texts |= {f"summary/{table.name}.tex": tables.format_latex(table) for table in all_tables if table.latex}
    contents, images = dict[str, bytes](), {}
    for plot in (plot for section in report.sections for plot in section.figures):
        png, pdf, inches = _render_plot(plot)
        contents |= {f"figures/{plot.name}.png": png, f"figures/{plot.name}.pdf": pdf}
        images[plot.name] = {"png": base64.b64encode(png).decode(), "inches": inches}
    loader = PackageLoader("backflow.report")
    jinja = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    texts[PAGE] = jinja.get_template("report.html").render(report=report, images=images, title=out.name, tables=tables)
    replace_files(out, contents | {name: text.encode(errors="replace") for name, text in texts.items()})
    return out / PAGE


def _render_plot(plot: Plot) -> tuple[bytes, bytes, float]:
    """Return the figure as PNG and as PDF, and its width in inches."""
    png, pdf = io.BytesIO(), io.BytesIO()
    with apply_style():
        figure = plot.draw()
        figure.savefig(png, format="png", dpi=DPI)
        figure.set_layout_engine("none")  # reuse the PNG's layout
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return png.getvalue(), pdf.getvalue(), figure.get_figwidth()
