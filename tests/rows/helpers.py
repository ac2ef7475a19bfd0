"""What the tests of row objects share."""

from pathlib import Path

import pyarrow as pa

import lakehouse_offload as lo
from lakehouse_offload.ceph.connection import connect
from lakehouse_offload.formats.tables import live_operations_of
from lakehouse_offload.rowstore import lineage, overruling
from lakehouse_offload.rowstore.definition import PROPERTY
from lakehouse_offload.rowstore.objects import NAMESPACE, RowObjects
from tests.lakes import IcebergLake


def by_id(rows):
    found = {row["id"]: row for row in rows.to_pylist()}
    assert len(found) == rows.num_rows, "a row is doubled"
    return found


def current(lake):
    return by_id(lo.to_dataset(lake.offloaded()).to_table())


def forget():
    """Drop what this process knows of tables' histories, as if it were a new one."""
    lineage._verdicts.clear()
    overruling._known.clear()


def version_of(lake):
    is_iceberg = isinstance(lake, IcebergLake)
    return lake.open().current_snapshot().snapshot_id if is_iceberg else lake.version()


def restore(lake, version):
    if isinstance(lake, IcebergLake):
        lake.open().manage_snapshots().rollback_to_snapshot(version).commit()
    else:
        lake.open().restore(version)


def set_text(lake, row, text):
    """Change a committed row as the plain library does."""
    if isinstance(lake, IcebergLake):
        table = lake.open()
        changed = pa.Table.from_pylist([{**row, "text": text}], table.schema().as_arrow())
        table.overwrite(changed, f"id = {row['id']}")
    else:
        lake.open().update(new_values={"text": text}, predicate=f"id = {row['id']}")


def expire(lake, lose_history=False):
    """Keep the current snapshot only. Iceberg's earlier metadata files still list the others."""
    table = lake.open()
    if not isinstance(lake, IcebergLake):
        table.create_checkpoint()
        for version in range(table.version()):
            Path(f"{lake.location}/_delta_log/{version:020}.json").unlink()
        return
    old = [s.snapshot_id for s in table.snapshots() if s.snapshot_id != version_of(lake)]
    table.maintenance.expire_snapshots().by_ids(old).commit()
    for entry in lake.open().metadata.metadata_log if lose_history else ():
        table.io.delete(entry.metadata_file)


def set_definition(lake, text):
    if isinstance(lake, IcebergLake):
        lake.open().transaction().set_properties({PROPERTY: text}).commit_transaction()
    else:
        lake.open().alter.set_table_properties({PROPERTY: text}, raise_if_not_exists=False)


def objects_of(table):
    operations = live_operations_of(table)
    committed = operations.latest()
    return RowObjects(committed.definition, operations.settings, committed.source.name)


def raw_objects(table):
    """Return the bytes of each row object."""
    objects, connection = objects_of(table), connect(live_operations_of(table).settings)
    return objects.each(lambda number: connection.read(objects.name_of(number), 0, 1 << 24))


def overwrite_object(table, number, content):
    name = objects_of(table).name_of(number)
    with connect(live_operations_of(table).settings).ioctx(name.pool, NAMESPACE) as pool:
        pool.write_full(name.name, content)
