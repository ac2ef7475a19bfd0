"""A throwaway PostgreSQL server, with its default durability, on a socket of its own."""

import io
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pyarrow as pa
import pyarrow.csv

_TYPES = {pa.int32(): "int", pa.int64(): "bigint", pa.string(): "text", pa.date32(): "date"}


@contextmanager
def postgres_with(rows, key):
    """Give a connection to a server whose table `t` holds `rows`."""
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"))
    user = "postgres" if os.getuid() == 0 else None  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            line = [programs / program, "-D", f"{folder}/data", *arguments]
            subprocess.run(line, user=user, cwd=folder, check=True, capture_output=True)

        run("initdb", "--auth=trust", "--username=bench", "--no-sync")
        run("pg_ctl", "start", "-l", "log", "-o", f"-c listen_addresses= -k {folder}")
        try:
            options = {"host": folder, "user": "bench", "dbname": "postgres", "autocommit": True}
            with psycopg.connect(**options) as connection:
                _load(connection, rows, key)
                yield connection
        finally:
            run("pg_ctl", "stop", "-m", "immediate")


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
