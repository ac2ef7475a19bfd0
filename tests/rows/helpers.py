"""What the tests of row objects share."""

import lakehouse_offload as lo
from lakehouse_offload.ceph.connection import connect
from lakehouse_offload.formats.tables import live_operations_of
from lakehouse_offload.rowstore.objects import NAMESPACE, RowObjects


def by_id(rows):
    found = {row["id"]: row for row in rows.to_pylist()}
    assert len(found) == rows.num_rows, "a row is doubled"
    return found


def current(lake):
    return by_id(lo.to_dataset(lake.offloaded()).to_table())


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
