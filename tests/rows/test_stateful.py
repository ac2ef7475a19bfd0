"""A seeded mix of everything, against a dict."""

import copy
import os
import random

import deltalake
import pyarrow as pa
import pytest
from pyiceberg.types import LongType

import lakehouse_offload as lo
from tests.lakes import LAKES, IcebergLake
from tests.rows.helpers import by_id, current

SEEDS = range(int(os.environ.get("LAKEHOUSE_OFFLOAD_STATEFUL_SEEDS", "1")))
STEPS = 90


class Machine:
    def __init__(self, lake, seed):
        self.lake, self.rng = lake, random.Random(seed)
        self.numbers, self.appended = ["n"], 1000
        self.model = {key: self.random_row(key) for key in range(0, 40, 2)}
        lake.create(self.arrow(self.model.values()), ["part"])
        self.handles = [lo.enable_rows(lake.offloaded(), "id", objects=3)]
        self.handles.append(lo.open_rows(lake.offloaded()))
        self.history = []

    @property
    def rows(self):
        return self.rng.choice(self.handles)

    def random_row(self, key):
        text = self.rng.choice([None, "", "é" * self.rng.randrange(400)])
        numbers = {name: self.rng.choice([None, 0, 7, -(2**60)]) for name in self.numbers}
        return {"id": key, "part": self.rng.choice("ab"), "text": text, **numbers}

    def arrow(self, rows):
        types = {"id": "int64", "part": "string", "text": "string"}
        schema = pa.schema(types | dict.fromkeys(self.numbers, "int64"))
        return pa.Table.from_pylist(list(rows), schema)

    def key(self):
        return self.rng.choice([self.rng.randrange(40), self.rng.choice(list(self.model))])

    def update(self):
        key = self.key()
        changes = dict(self.rng.sample(list(self.random_row(key).items())[1:], 2))
        if key in self.model:
            self.rows.update({"id": key}, changes)
            self.model[key] |= changes
        else:
            with pytest.raises(lo.MissingRowError):
                self.rows.update({"id": key}, changes)

    def upsert(self):
        rows = [self.random_row(self.key()) for _ in range(self.rng.randrange(1, 12))]
        self.rows.upsert(self.arrow(rows))
        self.model |= {row["id"]: row for row in rows}

    def delete(self):
        self.rows.delete({"id": (key := self.key())})
        self.model.pop(key, None)

    def get(self):
        assert self.rows.get({"id": (key := self.key())}) == self.model.get(key)

    def scan(self):
        assert current(self.lake) == self.model
        name = self.rng.choice(self.numbers)
        wanted = {k: row for k, row in self.model.items() if row["part"] == "a" and row[name] == 7}
        assert by_id(self.lake.offloaded_rows(f"part = 'a' and {name} = 7")) == wanted

    def flush(self):
        self.rows.flush()
        assert by_id(self.lake.rows()) == self.model
        self.history.append((self.lake.open(), copy.deepcopy(self.model)))

    def restripe(self):
        lo.restripe(self.lake.offloaded(), sort_by=self.rng.choice([None, "id"]))

    def append(self):
        self.appended += 1
        self.model[self.appended] = self.random_row(self.appended)
        self.rng.choice([self.lake.append, self.lake.append_aligned])(
            self.arrow([self.model[self.appended]])
        )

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
def test_against_a_dict(kind, seed, tmp_path, cluster, cephfs_dir):
    machine = Machine(LAKES[kind](tmp_path, f"{cephfs_dir}/t", cluster), seed)
    weights = {"update": 10, "upsert": 4, "delete": 3, "get": 6, "scan": 3, "flush": 1}
    weights |= {"restripe": 1, "append": 1, "change_schema": 1}
    steps = [name for name, weight in weights.items() for _ in range(weight * STEPS // 30)]
    machine.rng.shuffle(steps)
    for step in [*steps, "scan", "flush", "check_history"]:
        getattr(machine, step)()
