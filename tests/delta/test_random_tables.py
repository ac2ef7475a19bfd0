"""Random schemas, evolutions, deletes and filters: every side gives the in-memory answer."""

import itertools
import os
import random

import deltalake
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import lakehouse_offload as lo
from lakehouse_offload.model.columns import child_fields, nested_type
from tests.delta.builder import TableBuilder
from tests.random_rows import VALUES, filtered_by_datafusion, random_array, random_filter
from tests.sides import assert_same_rows

SEEDS = range(int(os.environ.get("LAKEHOUSE_OFFLOAD_TEST_SEEDS", 9)))
WIDER = {
    pa.int8(): [pa.int32(), pa.int64(), pa.float64()],
    pa.int32(): [pa.int64(), pa.float64(), pa.decimal128(38, 18)],
    pa.int64(): [pa.decimal128(38, 0)],
    pa.float32(): [pa.float64()],
    pa.decimal128(7, 2): [pa.decimal128(38, 18)],
    pa.date32(): [pa.timestamp("us")],
}
NAMES = (f"Col {number}" for number in itertools.count())


def random_fields(rng, depth):
    return [pa.field(next(NAMES), random_type(rng, depth)) for _ in range(rng.randint(2, 4))]


def random_type(rng, depth):
    if depth == 0 or rng.random() < 0.6:
        return rng.choice(list(VALUES))
    inner = pa.struct(random_fields(rng, depth - 1))
    element = pa.field("element", rng.choice([inner, pa.int32()]))
    return rng.choice([inner, inner, pa.list_(element), pa.map_(pa.int32(), inner)])


def evolved(rng, fields, mapped):
    """Add, drop, rename, reorder, drop and re-add, and widen, at every depth."""
    changed = []
    for position, field in enumerate(fields):
        draw = rng.random() if mapped and position else 1
        if draw < 0.15:
            changed.append(pa.field(field.name, random_type(rng, 1)))
        elif draw > 0.3:
            field = field.with_type(evolved_type(rng, field.type, mapped))
            changed.append(field.with_name(next(NAMES)) if draw < 0.5 else field)
    changed += random_fields(rng, 1)[: rng.randrange(2)]
    return changed[:1] + rng.sample(changed[1:], len(changed) - 1)


def evolved_type(rng, kind, mapped):
    if pa.types.is_struct(kind):
        return pa.struct(evolved(rng, kind, mapped))
    if children := child_fields(kind):
        last = children[-1].with_type(evolved_type(rng, children[-1].type, mapped))
        return nested_type(kind, [*children[:-1], last])
    return rng.choice([kind, *WIDER.get(kind, [])])


def converted(array, old, new):
    """Return what values written as type `old` read as under type `new`."""
    if pa.types.is_struct(new):
        known = {repr(field.metadata): number for number, field in enumerate(old)}
        children = [
            converted(array.field(at), old[at].type, field.type)
            if (at := known.get(repr(field.metadata))) is not None
            else pa.nulls(len(array), field.type)
            for field in new
        ]
        return pa.StructArray.from_arrays(children, fields=list(new), mask=array.is_null())
    if pa.types.is_map(new):
        items = converted(array.items, old.item_type, new.item_type)
        return pa.MapArray.from_arrays(array.offsets, array.keys, items, new, mask=array.is_null())
    if pa.types.is_list(new):
        values = converted(array.values, old.value_type, new.value_type)
        return pa.ListArray.from_arrays(array.offsets, values, new, mask=array.is_null())
    return array.cast(new)


def check(rng, side, path, expected):
    table = side.place(lo.DeltaTable(path, properties=side.properties))
    with side.reading():
        assert_same_rows(table.to_pyarrow_table(), expected)
        for _ in range(8):
            expression, text = random_filter(rng, expected.schema)
            print(expression, text)
            columns = rng.sample(expected.column_names, 2)
            wanted = expected.filter(expression)
            assert_same_rows(
                table.to_pyarrow_table(None, columns, filters=expression), wanted.select(columns)
            )
            assert table.to_pyarrow_dataset().count_rows(expression) == len(wanted)
            wanted = filtered_by_datafusion(expected, text)
            assert_same_rows(table.scan(columns, text), wanted.select(columns))


@pytest.mark.parametrize("seed", SEEDS)
def test_evolving_tables_with_deletion_vectors(seed, side, tmp_path):
    rng = random.Random(seed)
    mapping = ["name", "id", "none"][seed % 3]
    built = TableBuilder(tmp_path, [pa.field("id", pa.int64()), *random_fields(rng, 2)], mapping)
    written = []
    for file in range(4):
        if file:
            built.set_schema(evolved(rng, built.schema, mapping != "none"))
        kind, length = pa.struct(built.schema), rng.randint(1, 30)
        arrays = [random_array(rng, field.type, length) for field in kind]
        built.append(pa.table(arrays, schema=built.schema), rng.choice([1, 4, 100]))
        deleted = rng.sample(range(length), rng.choice([0, 0, length // 2, length - 1]))
        if deleted:
            built.delete(file, deleted, rng.choice("iup"))
        live = [row not in deleted for row in range(length)]
        written.append((pa.StructArray.from_arrays(arrays, fields=list(kind)), kind, live))
    current = pa.struct(built.schema)
    parts = [converted(rows, kind, current).filter(live) for rows, kind, live in written]
    check(rng, side, tmp_path, pa.Table.from_struct_array(pa.chunked_array(parts)))


@pytest.mark.parametrize("seed", SEEDS)
def test_tables_that_deltalake_wrote(seed, side, tmp_path):
    rng = random.Random(seed)
    partition_type = list(VALUES)[5 * seed % len(VALUES)]
    schema = pa.schema([pa.field("part", partition_type), *random_fields(rng, 1)])
    writer = deltalake.WriterProperties(max_row_group_size=rng.choice([2, 100]))
    written = []
    for _ in range(3):
        rows = pa.table([random_array(rng, field.type, 12) for field in schema], schema=schema)
        if pa.types.is_floating(partition_type):
            # The log spells every NaN alike, so one with a sign bit would not come back.
            part = rows["part"]
            rows = rows.set_column(0, "part", pc.if_else(pc.is_nan(part), pc.abs(part), part))
        deltalake.write_deltalake(
            tmp_path, rows, mode="append", partition_by=["part"], writer_properties=writer
        )
        written.append(rows)
        if rng.random() < 0.3:
            deltalake.DeltaTable(tmp_path).create_checkpoint()
    check(rng, side, tmp_path, pa.concat_tables(written))
