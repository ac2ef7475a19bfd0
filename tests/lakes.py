"""An Iceberg or a Delta table behind one interface, written and read by the plain libraries."""

import datetime as dt
import json
from decimal import Decimal
from pathlib import Path

import deltalake
import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.catalog.sql import SqlCatalog

import lakehouse_offload as lo
from lakehouse_offload.scan.plan.footer import open_parquet_file
from lakehouse_offload.storage.files import LocalFile


def numbered(start, stop, parts=3):
    ids = range(start, stop)
    return pa.table(
        {
            "id": pa.array(ids, pa.int64()),
            "part": [f"p{n % parts}" for n in ids],
            "text": [f"row {n * 7919 % 1000:03}" for n in ids],
        }
    )


def incompressible(count):
    """About 8 bytes a row in any codec, besides the ids."""
    return pa.table(
        {"id": pa.array(range(count), pa.int64()), "x": pc.random(count, initializer=1)}
    )


def of_every_type():
    """Three rows: low values, high values and nulls."""
    point = pa.struct([("x", pa.float64()), ("name", pa.string())])
    columns = {
        "id": (pa.int64(), 0, 1),
        "flag": (pa.bool_(), False, True),
        "small": (pa.int32(), -(2**31), 2**31 - 1),
        "single": (pa.float32(), 0.1, 2.5),
        "double": (pa.float64(), -1e300, 0.1),
        "cents": (pa.decimal128(9, 2), Decimal("-1.50"), Decimal("1234567.89")),
        "wide": (pa.decimal128(38, 10), Decimal("1e-10"), Decimal("9" * 28)),
        "day": (pa.date32(), dt.date(1900, 1, 2), dt.date(2024, 2, 29)),
        "local": (pa.timestamp("us"), -1_000_001, 1_700_000_000_000_001),
        "instant": (pa.timestamp("us", "UTC"), -1_000_001, 1_700_000_000_000_001),
        "text": (pa.string(), "a b/%+~é", "ü" * 40),
        "bytes": (pa.binary(), b"\x00a", b"\xff" * 20),
        "point": (point, {"x": 1.0, "name": None}, {"x": 2.0, "name": "b"}),
        "points": (pa.list_(point), [], [{"x": 1.0, "name": "a"}, None]),
        "tags": (pa.map_(pa.string(), pa.int64()), [("a", None)], [("b", 1), ("c", 2)]),
    }
    arrays = {name: pa.array([*values, None], kind) for name, (kind, *values) in columns.items()}
    return pa.table({**arrays, "id": pa.array([0, 1, 2])})


def in_order(rows):
    """Return rows by id, in a form in which NaN equals NaN."""
    return sorted((row["id"], repr(sorted(row.items()))) for row in _with_utc(rows).to_pylist())


def _with_utc(rows):
    for position, field in enumerate(rows.schema):
        if pa.types.is_timestamp(field.type):
            rows = rows.set_column(position, field.name, rows[position].cast(pa.int64()))
    return rows


class Lake:
    """`table` is the handle that tests restripe. Every other call opens one of its own."""

    def ids(self):
        return sorted(self.rows()["id"].to_pylist())

    def stored_files(self):
        """Return the Parquet files below a local table, live or not."""
        return {p for p in Path(self.location).rglob("*.parquet") if "_delta_log" not in p.parts}

    def all_files(self):
        return {path for path in Path(self.location).rglob("*") if path.is_file()}


class IcebergLake(Lake):
    name = "db.t"

    def __init__(self, folder, location=None, cluster=None):
        self.location = location or f"{folder}/t"
        self.properties = {
            "uri": f"sqlite:///{folder}/catalog.db",
            "warehouse": self.location,
            **(cluster.properties if cluster else {}),
        }
        self.catalog = SqlCatalog("test", **self.properties)
        self.catalog.create_namespace_if_not_exists("db")

    def create(self, rows, partition_by=(), file_bytes=None, properties=None):
        sized = {"write.target-file-size-bytes": str(file_bytes)} if file_bytes else {}
        self.table = self.catalog.create_table(
            self.name, rows.schema, self.location, properties={**sized, **(properties or {})}
        )
        with self.table.update_spec() as spec:
            for field in partition_by:
                name, transform = (field, "identity") if isinstance(field, str) else field
                spec.add_field(name, transform)
        if rows.num_rows:
            self.table.append(rows)
        return self.table

    def open(self):
        return self.catalog.load_table(self.name)

    def offloaded(self, **properties):
        return lo.offload(self.open(), properties)

    def append(self, rows):
        self.open().append(rows)

    def append_aligned(self, rows):
        self.offloaded().append(rows)

    def delete(self, condition):
        self.open().delete(condition)

    def rows(self, condition="true"):
        return self.open().scan(condition).to_arrow()

    def offloaded_rows(self, condition="true", **properties):
        return self.offloaded(**properties).scan(condition).to_arrow()

    def files(self):
        return sorted(task.file.file_path for task in self.open().scan().plan_files())

    def version(self, table=None):
        return (table or self.open()).metadata_location


class DeltaLake(Lake):
    def __init__(self, folder, location=None, cluster=None):
        self.name = self.location = location or f"{folder}/t"
        on_s3 = cluster and self.location.startswith("s3:")
        self.options = cluster.storage_options if on_s3 else None
        self.properties = cluster.properties if cluster else {}

    def create(self, rows, partition_by=(), file_bytes=None, properties=None):
        sized = {"delta.targetFileSize": str(file_bytes)} if file_bytes else {}
        deltalake.write_deltalake(
            self.location,
            rows,
            partition_by=list(partition_by),
            configuration={**sized, **(properties or {})},
            storage_options=self.options,
        )
        self.table = self.offloaded() if self.properties else self.open()
        return self.table

    def open(self):
        return deltalake.DeltaTable(self.location, storage_options=self.options)

    def offloaded(self, **properties):
        return lo.offload(self.open(), {**self.properties, **properties})

    def append(self, rows):
        deltalake.write_deltalake(self.open(), rows, mode="append")

    def append_aligned(self, rows):
        lo.write_deltalake(self.offloaded(), rows, mode="append")

    def delete(self, condition):
        self.open().delete(condition)

    def rows(self, condition=None):
        return pa.table(self.open().scan(predicate=condition).read_all())

    def offloaded_rows(self, condition=None, **properties):
        return pa.table(self.offloaded(**properties).scan(predicate=condition).read_all())

    def files(self):
        return sorted(self.open().file_uris())

    def version(self, table=None):
        return (table or self.open()).version()

    def log(self, version=None):
        """Return the actions of a local table's commit, as (kind, action) pairs."""
        version = self.version() if version is None else version
        lines = Path(f"{self.location}/_delta_log/{version:020}.json").read_text().splitlines()
        return [next(iter(json.loads(line).items())) for line in lines]


LAKES = {"iceberg": IcebergLake, "delta": DeltaLake}


def is_aligned(location):
    """Tell whether a local file is from our writer, and no row group crosses an object's end."""
    path = location.removeprefix("file://")
    file = open_parquet_file(LocalFile(location, path))
    grid = file.native.object_size
    return bool(grid) and all(g.start // grid == (g.end - 1) // grid for g in file.row_groups)
