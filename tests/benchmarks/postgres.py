"""A throwaway PostgreSQL server, with its default durability, on a socket of its own."""

import io
from contextlib import contextmanager

import psycopg
import pyarrow as pa
import pyarrow.csv

from samples.playground import postgres_server

_TYPES = {pa.int32(): "int", pa.int64(): "bigint", pa.string(): "text", pa.date32(): "date"}


@contextmanager
def postgres_with(rows, key):
    """Give a connection to a server whose table `t` holds `rows`."""
    with postgres_server() as database, psycopg.connect(database, autocommit=True) as connection:
        _load(connection, rows, key)
        yield connection


def _load(connection, rows, key):
    columns = ", ".join(
        f"{field.name} {_TYPES.get(field.type, 'numeric')}" for field in rows.schema
    )
    connection.execute(f"create table t ({columns})")
    with connection.cursor().copy("copy t from stdin (format csv)") as copy:
        for batch in rows.to_batches(100_000):
            text = io.BytesIO()
            pyarrow.csv.write_csv(batch, text, pyarrow.csv.WriteOptions(include_header=False))
            copy.write(text.getvalue())
    for statement in (f"alter table t add primary key ({key})", "vacuum analyze t", "checkpoint"):
        connection.execute(statement)
