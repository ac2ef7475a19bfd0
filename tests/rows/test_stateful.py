"""A seeded mix of everything, against a dict: ours and other engines' writes, replayed events, and
flushes that are killed."""

import copy
import itertools
import os
import random
import signal
import time

import deltalake
import pyarrow as pa
import pytest
from pyiceberg.types import LongType

import lakehouse_offload as lo
from tests.lakes import LAKES, IcebergLake
from tests.rows import processes
from tests.rows.helpers import by_id, current, forget, set_text

SEEDS = range(int(os.environ.get("LAKEHOUSE_OFFLOAD_STATEFUL_SEEDS", "1")))
STEPS = 90


class Machine:
    def __init__(self, lake, seed, start_process):
        self.start_process, self.kills = start_process, itertools.cycle(processes.KILLED_AFTER)
        self.positions, self.events = itertools.count(), []
        self.pending = set()
        """Keys whose last write is ours, and is not flushed."""
        self.lake, self.rng = lake, random.Random(seed)
        self.numbers, self.appended = ["n"], 1000
        self.model = {key: self.random_row(key) for key in range(0, 40, 2)}
        lake.create(self.arrow(self.model.values()), ["part"])
        self.handles = [lo.enable_rows(lake.offloaded(), "id", sequence="lsn", objects=3)]
        self.handles.append(lo.open_rows(lake.offloaded()))
        self.history = []

    @property
    def rows(self):
        return self.rng.choice(self.handles)

    def random_row(self, key):
        text = self.rng.choice([None, "", "é" * self.rng.randrange(400)])
        numbers = {name: self.rng.choice([None, 0, 7, -(2**60)]) for name in self.numbers}
        return {
            "id": key,
            "part": self.rng.choice("ab"),
            "text": text,
            **numbers,
            "lsn": next(self.positions),
        }

    def arrow(self, rows):
        types = {"id": "int64", "part": "string", "text": "string", "lsn": "int64"}
        schema = pa.schema(types | dict.fromkeys(self.numbers, "int64"))
        return pa.Table.from_pylist(list(rows), schema)

    def key(self):
        return self.rng.choice([self.rng.randrange(40), self.rng.choice(list(self.model))])

    def update(self):
        keys = [self.key() for _ in range(self.rng.choice([1, 1, 3]))]
        changes = dict(self.rng.sample(list(self.random_row(0).items())[1:-1], 2))
        if self.model.keys() >= set(keys):
            self.rows.update([{"id": key} for key in keys], changes)
            self.model |= {key: self.model[key] | changes for key in keys}
            self.pending.update(keys)
        else:
            with pytest.raises(lo.MissingRowError):
                self.rows.update([{"id": key} for key in keys], changes)

    def upsert(self):
        rows = [self.random_row(self.key()) for _ in range(self.rng.randrange(1, 12))]
        self.rows.upsert(self.arrow(rows))
        self.model |= {row["id"]: row for row in rows}
        self.pending.update(row["id"] for row in rows)

    def delete(self):
        self.rows.delete({"id": (key := self.key())})
        self.model.pop(key, None)
        self.pending.add(key)

    def apply(self):
        """New events, shuffled among some that have come before."""
        new = [(self.rng.choice("cud"), self.random_row(self.key())) for _ in range(6)]
        events = new + self.rng.sample(self.events, min(8, len(self.events)))
        self.rng.shuffle(events)
        ops, rows = zip(*events, strict=True)
        self.rows.apply(self.arrow(rows).append_column("op", [ops]))
        self.events += [(op, dict(row)) for op, row in new]
        for op, row in new:
            self.model[row["id"]] = row
            self.pending.add(row["id"])
            if op == "d":
                del self.model[row["id"]]

    def other_engine(self):
        """Write a key, most often a pending one. The engine sees committed rows only."""
        key = self.rng.choice(
            [self.key(), *self.rng.sample(sorted(self.pending), min(3, len(self.pending)))]
        )
        seen = [row for row in self.lake.rows().to_pylist() if row["id"] == key]
        deed = self.rng.choice(["delete", "change", "append"])
        time.sleep(0.002)
        if deed == "append" and (key in self.pending or not (seen or key in self.model)):
            self.model[key] = self.random_row(key)
            self.lake.append(self.arrow([self.model[key]]))
        elif deed == "change" and len(seen) == 1:
            self.model[key] = seen[0] | {"text": f"theirs {next(self.positions)}"}
            set_text(self.lake, seen[0], self.model[key]["text"])
        elif seen:
            self.lake.delete(f"id = {key}")
            self.model.pop(key, None)
        else:
            return
        self.pending.discard(key)
        # Another engine leaves no sequence behind, so an event of this key could count as new.
        self.events = [(op, row) for op, row in self.events if row["id"] != key]
        if self.rng.random() < 0.3:
            forget()

    def killed_flush(self):
        self.upsert()
        target, calls, commits = next(self.kills)
        child = self.start_process(processes.flush_until_killed, target, calls, 0)
        child.join()
        assert (child.exitcode, current(self.lake)) == (-signal.SIGKILL, self.model)
        if commits:
            assert by_id(self.lake.rows()) == self.model
            self.pending.clear()

    def get(self):
        keys = [self.key() for _ in range(5)]
        assert self.rows.get({"id": keys[0]}) == self.model.get(keys[0])
        assert self.rows.get([{"id": key} for key in keys]) == list(map(self.model.get, keys))

    def scan(self):
        assert current(self.lake) == self.model
        name = self.rng.choice(self.numbers)
        wanted = {k: row for k, row in self.model.items() if row["part"] == "a" and row[name] == 7}
        assert by_id(self.lake.offloaded_rows(f"part = 'a' and {name} = 7")) == wanted

    def flush(self):
        self.rows.flush()
        self.pending.clear()
        assert by_id(self.lake.rows()) == self.model
        self.history.append((self.lake.open(), copy.deepcopy(self.model)))

    def restripe(self):
        lo.restripe(self.lake.offloaded(), sort_by=self.rng.choice([None, "id"]))

    def append(self):
        self.appended += 1
        self.model[self.appended] = self.random_row(self.appended)
        append = self.rng.choice([self.lake.append, self.lake.append_aligned])
        append(self.arrow([self.model[self.appended]]))
        if append == self.lake.append_aligned:
            self.pending.clear()

    def change_schema(self):
        old, new = self.rng.choice(self.numbers), f"c{self.rng.randrange(10**9)}"
        change = self.rng.choice(["add", "rename", "add again"])
        if not isinstance(self.lake, IcebergLake):
            change = "add"
            self.lake.open().alter.add_columns(deltalake.Field(new, "long"))
        elif change == "rename":
            self.lake.open().update_schema().rename_column(old, new).commit()
        else:
            if change == "add again":
                self.lake.open().update_schema().delete_column(new := old).commit()
            self.lake.open().update_schema().add_column(new, LongType()).commit()
        self.numbers = [n for n in self.numbers if change == "add" or n != old] + [new]
        for row in self.model.values():
            row[new] = row.pop(old) if change == "rename" else None
        self.handles = [lo.open_rows(self.lake.offloaded()) for _ in self.handles]

    def check_history(self):
        for table, model in self.history:
            if isinstance(self.lake, IcebergLake):
                assert by_id(table.scan().to_arrow()) == model
            else:
                named = lo.DeltaTable(
                    self.lake.location, table.version(), properties=self.lake.properties
                )
                assert by_id(named.to_pyarrow_table()) == model


@pytest.mark.filterwarnings("ignore:.*is not aligned")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", LAKES)
def test_against_a_dict(kind, seed, tmp_path, cluster, cephfs_dir, concurrent_for):
    concurrent_for(0)
    lake = LAKES[kind](tmp_path, f"{cephfs_dir}/t", cluster)

    def start_process(work, *arguments):
        return processes.start(work, lake, cluster, tmp_path, *arguments)

    machine = Machine(lake, seed, start_process)
    weights = {"update": 7, "upsert": 2, "delete": 3, "get": 4, "scan": 3, "flush": 1}
    weights |= {"restripe": 1, "append": 1, "change_schema": 1, "apply": 3, "other_engine": 5}
    steps = [name for name, weight in weights.items() for _ in range(weight * STEPS // 30)]
    steps += ["killed_flush"] * len(processes.KILLED_AFTER)
    machine.rng.shuffle(steps)
    for step in [*steps, "scan", "flush", "check_history"]:
        getattr(machine, step)()
