"""Every way into a Dataset gives our rows, on a table whose files alone would give others."""

import math
import pickle

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from pyarrow import acero
from pyarrow.compute import field

import lakehouse_offload as lo
from lakehouse_offload.engines.arrow.scanner import SourceScanner
from tests.delta.builder import TableBuilder
from tests.sides import assert_same_rows

WRITTEN = pa.table(
    {
        "id": range(10),
        "x": [1.0, 9.0, math.nan, 0.0, -0.0, None, 5.0, 9.0, math.nan, 2.5],
        "f": pa.array([0.1, 1, math.nan, 0, 2, None, 5, 1, 3, math.nan], pa.float32()),
        "s": list("abcdefghij"),
    }
)
LIVE = WRITTEN.filter(~field("id").isin([1, 7]))
KEYS = pa.table({"id": range(10)})


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    built = TableBuilder(tmp_path_factory.mktemp("dataset"), WRITTEN.schema)
    for file in range(2):
        built.append(WRITTEN.slice(5 * file, 5), row_group_size=2)
        built.delete(file, [file + 1])
    return built.path


@pytest.fixture
def dataset(path):
    return lo.DeltaTable(path).to_pyarrow_dataset()


def written(data, folder):
    ds.write_dataset(data, folder, format="parquet")
    return ds.dataset(folder).to_table()


def scanned_by_acero(dataset):
    rows = acero.Declaration("scan", acero.ScanNodeOptions(dataset)).to_table()
    return rows.select(dataset.schema.names)


ROUTES = {
    "to_table": lambda d, _: d.to_table(),
    "to_batches": lambda d, _: pa.Table.from_batches(d.to_batches(batch_size=1)),
    "head": lambda d, _: d.head(100),
    "take": lambda d, _: d.take(list(range(d.count_rows()))),
    "sort_by": lambda d, _: d.sort_by("id").to_table(),
    "join": lambda d, _: d.join(ds.dataset(KEYS), "id").to_table(),
    "joined": lambda d, _: ds.dataset(KEYS).join(d, "id", join_type="inner").to_table(),
    "join_asof": lambda d, _: d.sort_by("id").join_asof(ds.dataset(KEYS), "id", [], 0).to_table(),
    "union": lambda d, _: ds.dataset([d]).to_table(),
    "children": lambda d, _: ds.dataset(d.children).to_table(),
    "fragments": lambda d, _: pa.concat_tables(f.to_table() for f in d.get_fragments()),
    "replace_schema": lambda d, _: d.replace_schema(d.schema).to_table(),
    "pickle": lambda d, _: pickle.loads(pickle.dumps(d)).to_table(),
    "stream": lambda d, _: pa.table(d),
    "acero": lambda d, _: scanned_by_acero(d),
    "from_dataset": lambda d, _: ds.Scanner.from_dataset(d).to_table(),
    "to_reader": lambda d, _: d.scanner().to_reader().read_all(),
    "scan_batches": lambda d, _: pa.Table.from_batches(b for b, _ in d.scanner().scan_batches()),
    "write dataset": written,
    "write scanner": lambda d, folder: written(d.scanner(), folder),
    "duckdb": lambda d, _: duckdb.connect().from_arrow(d).to_arrow_table(),
    "duckdb scanner": lambda d, _: duckdb.connect().from_arrow(d.scanner()).to_arrow_table(),
    "polars": lambda d, _: pl.scan_pyarrow_dataset(d).collect().to_arrow(),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("condition", [None, field("x") != 1], ids=["whole", "filtered"])
def test_every_route(route, condition, dataset, tmp_path):
    if condition is not None:
        dataset = dataset.filter(field("id") < 9).filter(condition)
    expected = LIVE if condition is None else LIVE.filter((field("id") < 9) & condition)
    assert_same_rows(ROUTES[route](dataset, tmp_path), expected)


def test_no_scanner_method_reaches_the_missing_cpp_scanner():
    inherited = {name for name in dir(ds.Scanner) if not name.startswith(("_", "from_"))}
    assert inherited <= set(vars(SourceScanner))


def test_pyarrows_own_scanner_reads_a_file_at_a_time(dataset):
    batches = ds.Scanner.from_dataset(dataset).scan_batches()
    assert len({batch.fragment.path for batch in batches}) == len(dataset.files) == 2


@pytest.mark.parametrize(
    "columns",
    [["s", "id", "s"], [], {"twice": field("id") * 2, "one": ds.scalar(1)}, {"first": field(0)}],
    ids=str,
)
@pytest.mark.parametrize("condition", [field("id") > 2, field("id") + 0 > 2], ids=str)
def test_projections(columns, condition, dataset):
    scanner = dataset.scanner(columns, condition)
    expected = ds.dataset(LIVE).to_table(columns, condition)
    assert scanner.count_rows() == len(scanner.to_table()) == len(expected)
    assert scanner.projected_schema == expected.schema
    assert_same_rows(scanner.to_table(), expected)
    assert len(scanner.head(2)) == 2


def test_take_keeps_order_and_repeats(dataset):
    ids = dataset.to_table()["id"].to_pylist()
    assert dataset.take([7, 0, 7], ["id"])["id"].to_pylist() == [ids[7], ids[0], ids[7]]
    with pytest.raises(IndexError, match="8 rows"):
        dataset.take([8])


def test_another_schema_casts_and_fills(dataset):
    schema = pa.schema({"s": pa.large_string(), "id": pa.string(), "new": pa.int8()})
    rows = dataset.replace_schema(schema).to_table(filter=(field("id") > "6") & (field("s") < "j"))
    assert rows == pa.table({"s": ["i"], "id": ["8"], "new": [None]}, schema)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["idd"]}, "did you mean 'id'"),
        ({"filter": field("S") == "a"}, "did you mean 's'"),
        ({"filter": field("s") > 1}, "no kernel"),
        ({"filter": field("s").cast("int8") > 1}, "Failed to parse"),
    ],
)
def test_bad_requests(options, message, dataset):
    with pytest.raises(lo.OffloadError, match=message):
        dataset.to_table(**options)


@pytest.mark.parametrize(
    "condition",
    [
        *("x > 2", "x < 2", "x != 1", "x = 0", "x = 'nan'::double", "x in (0, 1, 7)", "f = 0.1"),
        *("x not in (1, 5)", "x is null", "id in (0, 1, 5)", "id = 2 or id = 7", "s >= 'h'"),
        *("x in (select x from live where id in (2, 3))", "true order by x desc, id limit 2"),
        "id in (select id + 1 from live)",
    ],
)
def test_duckdb_gets_its_own_answer(condition, path, side):
    dataset = side.place(lo.DeltaTable(path, properties=side.properties)).to_pyarrow_dataset()
    connection = duckdb.connect()
    connection.register("ours", dataset)
    connection.from_arrow(LIVE).create("live")
    ours, live = (f"select id from {name} where {condition}" for name in ("ours", "live"))
    with side.reading():
        assert sorted(connection.sql(ours).fetchall()) == sorted(connection.sql(live).fetchall())


x = pl.col("x")


@pytest.mark.parametrize(
    "condition",
    [
        *(x > 2, x >= 0, x < 2, ~(x > 2), x != 1, x.is_nan(), x.is_between(0, 9), pl.lit(2) < x),
        *(x == math.nan, x != math.nan, x < math.nan, x <= math.nan, x > math.nan, x >= math.nan),
        *(x.is_in([0.0, math.nan]), ~x.is_in([1.0]), pl.col("f") == 0.1, pl.col("f") > 0.1),
        *((x > 6) | (pl.col("id") == 0), ~pl.col("id").is_in([0]), x > pl.col("f"), x * 2 > 3),
        *(x == pl.col("f"), ~(x <= pl.col("f")), pl.lit(math.nan) > x, x != pl.col("id")),
    ],
    ids=str,
)
def test_polars_gets_its_own_answer(condition, dataset):
    found = pl.scan_pyarrow_dataset(dataset).filter(condition).select("id").collect()
    assert sorted(found["id"]) == sorted(pl.from_arrow(LIVE).filter(condition)["id"])


def test_polars_is_still_told_from_other_callers(dataset):
    """Polars pushes the very filter that a user may write. Only its stack frame gives it away."""
    with lo.profile() as profile:
        found = pl.scan_pyarrow_dataset(dataset).filter(x > 2).collect()
    assert profile.rows == len(found), "Polars no longer pushes its filter"
    assert found["x"].is_nan().sum() == 2, "Polars has moved its call; see SourceDataset.scanner"

    def users_own(_):
        return pl.DataFrame(dataset.to_table(filter=field("x") > 2))

    found = pl.LazyFrame().map_batches(users_own, schema=found.schema).collect()
    assert sorted(found["x"]) == [2.5, 5.0]


@pytest.mark.parametrize(
    "query",
    [
        lambda d: duckdb.connect().from_arrow(d).filter("id in (0, 2, 4)").select("s").fetchall(),
        lambda d: pl.scan_pyarrow_dataset(d).filter(pl.col("id").is_in([0, 2, 4])).collect(),
    ],
    ids=["duckdb", "polars"],
)
def test_engines_push_their_filters(query, dataset):
    with lo.profile() as profile:
        assert len(query(dataset)) == 3
    assert profile.files_pruned == 1
