"""Reading a source's columns in the Arrow layouts that a caller asks for."""

from dataclasses import replace

import pyarrow as pa

from lakehouse_offload.model.columns import Column, child_fields, columns_by_name, is_list
from lakehouse_offload.model.values import VARIABLE_BYTES


def column_for(field: pa.Field, stored: Column | None) -> Column:
    """Return the column to scan for a field of the dataset: in its type, if the scan can."""
    if stored is None:
        return replace(columns_by_name([field])[0], stored_names=())
    return retyped(stored, field) if same_values(stored.type, field.type) else stored


def retyped(column: Column, field: pa.Field) -> Column:
    """Return the column with other layouts of its strings, binaries and lists."""
    if pa.types.is_dictionary(field.type):
        return column
    fields = child_fields(field.type)
    children = [retyped(*pair) for pair in zip(column.children, fields, strict=True)]
    changed = replace(column, field=field)
    return changed.with_children(children) if children else changed


def same_values(stored: pa.DataType, declared: pa.DataType) -> bool:
    """Tell whether two types differ in layout only."""
    if stored == declared:
        return True
    if pa.types.is_dictionary(declared):
        return same_values(stored, declared.value_type)
    if stored in VARIABLE_BYTES:
        return declared in VARIABLE_BYTES
    ours, theirs = child_fields(stored), child_fields(declared)
    if is_list(stored) and is_list(declared):
        return same_values(ours[0].type, theirs[0].type)
    return (
        bool(ours)
        and stored.id == declared.id
        and [field.name for field in ours] == [field.name for field in theirs]
        and all(same_values(a.type, b.type) for a, b in zip(ours, theirs, strict=True))
    )
