"""Every Arrow spelling of valid rows is taken, at any depth, and invalid ones are named."""

import datetime as dt
import uuid
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import lakehouse_offload as lo
from lakehouse_offload.model.columns import columns_by_name
from lakehouse_offload.rows.inputs import as_rows, whole_rows
from lakehouse_offload.writing.inputs import plain_rows

WORDS = ["a", None, "longer than a view holds inline", "a", "a"]
LISTS = [[1, 2], None, [3, None], [4, 5], [1, 2]]
MOMENT = dt.datetime(2020, 1, 2, 3, tzinfo=dt.timezone.utc)


def five(value, kind):
    return pa.array([value, None, value, value, None], kind)


def coded(values):
    return pa.DictionaryArray.from_arrays(pa.array([4, None, 2, 1, 0], pa.int8()), values)


def runs(values):
    return pa.RunEndEncodedArray.from_arrays([1, 3, 4, 5, 6], values).slice(1)


def listed(values):
    mask = pa.array([False, True, False, False, False])
    return pa.ListArray.from_arrays([0, 1, 2, 2, 4, 5], values, mask=mask)


def viewed(values):
    return pa.ListViewArray.from_arrays([3, 0, 1, 0, 4], [2, 0, 3, 1, 1], values)


def in_struct(values):
    return pa.StructArray.from_arrays([values], ["f"], mask=pa.array([False] * 4 + [True]))


def in_map(values):
    return pa.MapArray.from_arrays([0, 1, 1, 3, 4, 5], pa.array("abcde", pa.string_view()), values)


SPELLINGS = {
    "large": pa.array(WORDS, pa.large_string()),
    "string view": pa.array(WORDS, pa.string_view()),
    "binary view": pa.array(WORDS, pa.string()).cast(pa.binary_view()),
    "dictionary": pa.array(WORDS).dictionary_encode(),
    "runs": pc.run_end_encode(pa.array(WORDS)),
    "list view": pa.array(LISTS, pa.list_view(pa.int64())),
    "large list view": pa.array(LISTS, pa.large_list_view(pa.int64())),
    "fixed list": pa.array(LISTS, pa.list_(pa.int64(), 2)),
    "uuid": five(uuid.UUID(int=7).bytes, pa.uuid()),
    "json": five("{}", pa.json_()),
    "bool8": pa.bool8().wrap_array(five(2, pa.int8())),
    "half": five(1.5, pa.float32()).cast(pa.float16()),
    "decimal32": five(Decimal("1.5"), pa.decimal32(4, 1)),
    "decimal256": five(Decimal("1.5"), pa.decimal256(30, 1)),
    "date64": five(dt.date(1969, 1, 2), pa.date64()),
    "zoned": five(MOMENT, pa.timestamp("ms", "+02:00")),
}
WRAPPERS = [lambda values: values, coded, runs, listed, viewed, in_struct, in_map]


def spelled_rows():
    """A column for each spelling inside each wrapper, sliced and chunked."""
    columns = {
        f"{name.replace(' ', '_')}_{number}": wrap(values)
        for name, values in SPELLINGS.items()
        for number, wrap in enumerate(WRAPPERS)
        if not (wrap is runs and name == "runs")
    }
    return pa.table({name: pa.chunked_array([a[1:3], a[3:]]) for name, a in columns.items()})


def test_values_survive_in_plain_types():
    given = spelled_rows()
    plain = plain_rows(given).read_all()
    plain.validate(full=True)
    for name in given.column_names:
        assert plain[name].to_pylist() == given[name].to_pylist(), name
    for word in ("view<", "_view,", "_view>", "dictionary<", "run_end", "fixed_size", "arrow.json"):
        assert word not in "".join(str(field.type) for field in plain.schema)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pa.table({"a": [[{}]]}), "'a.item' is a struct with no fields"),
        (pa.table([[1], [2]], names=["a", "a"]), "'a' twice"),
        (pa.table({"a": pa.StructArray.from_arrays([[1], [2]], ["b", "b"])}), "'a.b' twice"),
        (pa.table({"a": [dt.timedelta(1)]}), "'a' is duration"),
        (pa.table({"a": pa.array([b"\xff"]).view(pa.string())}), "'a' holds an invalid value"),
        ([pa.record_batch({"a": [1]}), pa.record_batch({"b": [1]})], "one batch has"),
        (pa.table({}), "no columns"),
        ({"a": [1]}, "cannot write a dict"),
    ],
)
def test_invalid_rows_are_refused_by_name(data, message):
    with pytest.raises(lo.OffloadError, match=message):
        plain_rows(data).read_all()


def test_both_formats_take_every_spelling(catalog, tmp_path):
    given = spelled_rows().append_column("id", pa.array(range(4)))
    expected = plain_rows(given).read_all().to_pylist()
    table = catalog.create_table("db.t", given.schema)
    table.append(given.to_reader())
    assert table.scan().to_arrow().to_pylist() == expected
    assert table.upsert(given, ["id"]).rows_updated == 0

    lo.write_deltalake(tmp_path / "delta", given)
    expected = plain_rows(given, keep_uuid=False).read_all().to_pylist()
    assert lo.DeltaTable(tmp_path / "delta").to_pyarrow_table().to_pylist() == expected


def test_a_stream_that_turns_invalid_leaves_no_file(catalog, tmp_path):
    good = pa.record_batch({"a": [str(n) for n in range(20_000)]})
    bad = pa.record_batch({"a": pa.array([b"\xff"]).view(pa.string())})
    properties = {"write.target-file-size-bytes": "1", "write.parquet.row-group-limit": "5000"}
    table = catalog.create_table("db.t", good.schema, properties=properties)
    for write in (table.append, lambda rows: lo.write_deltalake(tmp_path / "delta", rows)):
        with pytest.raises(lo.OffloadError, match="'a' holds an invalid value"):
            write(pa.RecordBatchReader.from_batches(good.schema, [good, good, good, bad]))
    assert not list(tmp_path.rglob("*.parquet"))


def test_pending_rows_take_every_spelling():
    given = spelled_rows().select(["list_view_2", "string_view_1", "runs_6"])
    plain = plain_rows(given).read_all()
    batches = whole_rows(as_rows(given), columns_by_name(plain.schema), [])
    assert pa.Table.from_batches(batches).to_pylist() == given.to_pylist()
