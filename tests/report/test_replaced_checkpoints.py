"""Rows from a checkpoint that was replaced are excluded from the report."""

import shutil
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from backflow.report.studies import build_studies_part
from backflow.report.witness import build_witness_part

RELEASED_OUTPUT = Path(__file__).parents[1] / "compatibility" / "fixture" / "output"
STUDY_DIRECTORIES = ("tomography", "channels", "linearised", "transitions", "curricula")


def edit_rows(out, directory_names, edit):
    for path in [path for name in directory_names for path in (out / name).glob("custom-*")]:
        table = pq.read_table(path)
        edited = pa.Table.from_pandas(edit(table.to_pandas()), table.schema, preserve_index=False)
        pq.write_table(edited.replace_schema_metadata(table.schema.metadata), path)


def replace_hash(rows):
    return rows.assign(start_hash=rows["start_hash"].mask(rows["seed"] == 1, "replaced"))


def read_report(out):
    parts = build_witness_part(out, 0.01, None), build_studies_part(out, 0.01)
    frames = {table.name: table.frame for part in parts for section in part.sections for table in section.tables}
    return frames, [text for part in parts for text in part.cautions if text.startswith("Excluded")]


@pytest.mark.parametrize("directory_names", [("diagnostics", "curves", *STUDY_DIRECTORIES), ("channels", "curricula")])
def test_report_equals_that_without_the_rows_of_the_replaced_checkpoint(tmp_path, directory_names):
    stale, clean = (shutil.copytree(RELEASED_OUTPUT, tmp_path / name) for name in ("stale", "clean"))
    edit_rows(stale, directory_names, replace_hash)
    edit_rows(clean, directory_names, lambda rows: rows[rows["seed"] != 1])
    (actual, warnings), (expected, clean_warnings) = read_report(stale), read_report(clean)
    assert actual.keys() == expected.keys()
    for name, frame in expected.items():
        pd.testing.assert_frame_equal(actual[name], frame, obj=name)
    assert (len(warnings), clean_warnings) == (len(directory_names), [])


def test_study_of_the_stored_checkpoint_is_kept_beside_older_shards(tmp_path):
    out = shutil.copytree(RELEASED_OUTPUT, tmp_path / "out")
    edit_rows(out, ("shards", "diagnostics", "curves"), replace_hash)
    frames, warnings = read_report(out)
    assert (set(frames["linearised"]["seeds"]), warnings) == ({2}, [])
