"""Conversion of stored rows from an earlier format version of their table. See docs/shards.md."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

# The columns that one format version adds. Each maps to its value in older rows: a constant (None for null), or a
# function from the rows in the previous version to an array. A migration cannot rename, retype or remove a column,
# because `pandas.read_parquet` reads a directory of mixed versions with the schema of whichever file comes first.
Migration = Mapping[str, Any]


def get_previous_schema(schema: pa.Schema, migrations: Sequence[Migration]) -> pa.Schema:
    """Return `schema` without the columns that `migrations` add."""
    added_names = {name for migration in migrations for name in migration}
    return pa.schema([field for field in schema if field.name not in added_names])


def apply_migrations(rows: pa.Table, schema: pa.Schema, migrations: Sequence[Migration]) -> pa.Table:
    """Convert `rows` from `get_previous_schema(schema, migrations)` to `schema`."""
    for migration in migrations:
        for name, value in migration.items():
            field = schema.field(name)
            values = value(rows) if callable(value) else [value] * rows.num_rows
            rows = rows.append_column(field, pa.array(values, field.type))
    return rows.select(schema.names)
