"""A cluster behind a link that can be shaped, and the tables that benchmarks read from it."""

import posixpath
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import deltalake
import pyarrow as pa
import pyarrow.parquet as pq
import pyiceberg.catalog
import pyiceberg.manifest
from pyiceberg.io.pyarrow import _dataframe_to_data_files

import lakehouse_offload as lo
from lakehouse_offload.devcluster.cluster import Cluster
from lakehouse_offload.formats.iceberg.read import manifests
from lakehouse_offload.placement import rgw
from lakehouse_offload.scan.plan import footer
from tests.benchmarks.meter import measure
from tests.benchmarks.network import STORAGE_ADDRESS

# Enough placement groups that objects spread evenly over the OSDs.
_CONFIG = {"osd pool default pg num": "32", "osd pool default pgp num": "32"}
_APPEND_ROWS = 6_100_000


@dataclass(frozen=True)
class Stored:
    """One set of Parquet files, which is both an Iceberg table and a Delta table."""

    identifier: str
    catalog_properties: dict
    storage_options: dict
    files: list
    size_bytes: int

    @property
    def folder(self):
        return posixpath.dirname(self.files[0])

    def plain(self):
        catalog = pyiceberg.catalog.load_catalog("bench", **self.catalog_properties)
        return catalog.load_table(self.identifier)

    def offloaded(self, mode="auto"):
        return lo.offload(self.plain(), {"offload.mode": mode})


class Lab:
    def __init__(self, network, cluster, scratch, data_folder):
        self.network, self.cluster, self.scratch = network, cluster, scratch
        self.data_folder = data_folder
        self._properties = {"uri": f"sqlite:///{scratch}/catalog.db", **cluster.properties}
        self._catalog = pyiceberg.catalog.load_catalog("bench", **self._properties)
        self._catalog.create_namespace("bench")
        self._tables = {}

    def tpch(self, name="lineitem", scale=1):
        """Return the path of a TPC-H table, generated on first use."""
        folder = self.data_folder / f"tpch-{scale}"
        if not (path := folder / f"{name}.parquet").exists():
            program = Path(sys.executable).with_name("tpchgen-cli")
            options = ["--scale-factor", str(scale), "--tables", name, "--output-dir", folder]
            subprocess.run([program, "parquet", *options], check=True, capture_output=True)
        return path

    def tpch_table(self, name="lineitem", scale=1, aligned=True, store="cephfs"):
        return self.table(
            f"{name}_{scale}", lambda: parts_of(self.tpch(name, scale)), aligned, store
        )

    def table(self, name, parts, aligned=True, store="cephfs"):
        """Return the table of what `parts()` yields, as pyiceberg writes it or after `restripe`."""
        identifier = f"bench.{name}_{store}_{'aligned' if aligned else 'plain'}"
        if identifier not in self._tables:
            table = self.append(identifier, parts(), store)
            if aligned:
                replaced = files_of(table)
                lo.restripe(table)
                # So that the folder is this table to readers that list it.
                for location in replaced:
                    table.io.delete(location)
            stored = self.describe(table)
            deltalake.convert_to_deltalake(stored.folder, storage_options=stored.storage_options)
            self._tables[identifier] = stored
        return self._tables[identifier]

    def append(self, identifier, parts, store="cephfs", root=None):
        """Create a table with plain pyiceberg, with a data file or more for each part."""
        self.network.shape("unshaped")
        root = root or ("s3://lake" if store == "s3" else self.cluster.cephfs)
        first = next(parts := iter(parts))
        table = self._catalog.create_table(
            identifier, first.schema, location=f"{root}/{identifier}"
        )
        with (
            table.transaction() as transaction,
            transaction.update_snapshot().fast_append() as append,
        ):
            for part in filter(len, chain([first], parts)):
                for file in _dataframe_to_data_files(transaction.table_metadata, part, table.io):
                    append.append_data_file(file)
        return table

    def describe(self, table):
        size = sum(task.file.file_size_in_bytes for task in table.scan().plan_files())
        options = self.cluster.storage_options if table.location().startswith("s3") else {}
        return Stored(".".join(table.name()), self._properties, options, files_of(table), size)

    def measure(self, work, link="unshaped"):
        """Run `work()` in this process with cold client caches; return its result and its cost."""
        self.make_cold(link)
        forget_tables()
        return measure(self.cluster, work)

    def make_cold(self, link):
        self.network.shape("unshaped")
        self.cluster.remount()
        self.network.shape(link)


@contextmanager
def open_lab(network, scratch, data_folder, osds=3, s3=True):
    scratch.mkdir()
    with network.on_storage_side():
        cluster = Cluster.start(
            scratch / "cluster", osds=osds, s3=s3, address=STORAGE_ADDRESS, config=_CONFIG
        )
    with cluster:
        cluster.remount()  # ceph-fuse belongs on the client's side
        yield Lab(network, cluster, scratch, data_folder)


def parts_of(path):
    """Yield a Parquet file as tables that fit in memory, in types that both formats have."""
    file = pq.ParquetFile(path)
    schema = pa.schema(
        field.with_type(pa.string()) if pa.types.is_string_view(field.type) else field
        for field in file.schema_arrow
    )
    for batch in file.iter_batches(_APPEND_ROWS):
        yield pa.Table.from_batches([batch]).cast(schema)


def files_of(table):
    return [task.file.file_path for task in table.scan().plan_files()]


def forget_tables():
    """Empty this process's caches of manifests, footers and placements."""
    pyiceberg.manifest.clear_manifest_cache()
    for cache in (footer._cache, manifests._cache, rgw._placements):
        cache.clear()
