"""Filters that split a table of unknown content, made from its own values."""

import pyarrow as pa
import pyarrow.compute as pc

from tests.random_rows import leaves


def sample_filters(rows, limit=40):
    """Yield the path, a value of the column (or None), and pyarrow expressions that test it."""
    for path, kind in list(leaves(rows.schema))[:limit]:
        field = pc.field(*path)
        values = rows[path[0]] if len(path) == 1 else pc.struct_field(rows[path[0]], path[1:])
        if pa.types.is_nested(kind) or pa.types.is_null(kind) or kind == pa.float16():
            yield path, None, [field.is_null(), field.is_valid()]
        elif len(valid := values.drop_null()):
            value = valid[len(valid) // 2]
            yield path, value, [field == value, field > value, (field < value) | field.is_null()]
