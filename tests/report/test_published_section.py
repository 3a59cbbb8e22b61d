import pytest

from backflow.report.witness import build_witness_part
from benchmarks.synthetic_shards import SyntheticGroup, make_job_group

NAMES = {"dataset": "imagenette", "model": "smallcnn", "regime": "resonant_strong"}


def build_section(out, synthetic):
    synthetic.write(out)
    sections = build_witness_part(out, 0.01, None).sections
    return next(section for section in sections if section.title == "Comparison with the paper")


def test_standard_deviation_over_all_repeats_is_shown_beside_the_published_one(tmp_path):
    synthetic = SyntheticGroup(make_job_group(**NAMES), between=0.03)
    table = build_section(tmp_path, synthetic).tables[0]
    measured, published = (table.frame[table.columns[f"{name} s.d."]].item() for name in ("measured", "published"))
    assert measured == pytest.approx(synthetic.make_rows()["delta"].std())
    assert published == pytest.approx(0.0935, abs=5e-5)


@pytest.mark.parametrize(
    ("changes", "is_hollow"),
    [({}, False), ({"probe.part": 256}, False), ({"probe.part": 256, "batch_size": 64}, True)],
)
def test_point_is_hollow_only_if_a_setting_can_change_the_mean(tmp_path, changes, is_hollow):
    section = build_section(tmp_path, SyntheticGroup(make_job_group(changes=changes, **NAMES)))
    point = section.figures[0].draw().axes[0].lines[0]
    assert (point.get_markerfacecolor() == "white") == is_hollow
    assert all(key in section.tables[0].frame["differs"].item() for key in changes)
