"""Seeded random queries over tables that all have the columns of `SCHEMA`."""

import math
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa

from tests.random_rows import VALUES, random_array

SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "k": pa.int32(),
        "big": pa.int64(),
        "flag": pa.bool_(),
        "f": pa.float32(),
        "x": pa.float64(),
        "cents": pa.decimal128(7, 2),
        "wide": pa.decimal128(38, 18),
        "s": pa.string(),
        "bin": pa.binary(),
        "day": pa.date32(),
        "moment": pa.timestamp("us"),
        "instant": pa.timestamp("us", "UTC"),
    }
)
# Sums of these are exact in any order.
_FLOATS = [0.0, -0.0, 1.0, -2.5, 0.25, 3.0, 96.0, math.nan, -math.nan, math.inf, -math.inf]
_SMALL = {"k": [-7, 0, 1, 2, 3, 5], "f": _FLOATS, "x": _FLOATS}
_NUMBERS = ["id", "k", "big", "f", "x", "cents", "wide"]
_LITERALS = ["0", "1", "2", "-3", "1.5", "0.25", "2e0", "100000"]
_PATTERNS = ["a%", "%b", "%x_", "_", "a\\%", "%", "", "%🙂", "%A%", "it''s", "x%y"]
_JOINS = ["join", "join", "left join", "right join", "full join", "semi join", "anti join"]
_KEYS = [(name, name) for name in SCHEMA.names] + [("k", "big"), ("id", "k"), ("k", "cents")]


def random_rows(rng, first_id, count):
    def column(field):
        if field.name == "id":
            return pa.array(range(first_id, first_id + count), field.type)
        if field.name in _SMALL:
            drawn = rng.choices([*_SMALL[field.name], None], k=rng.randint(1, 6))
            return pa.array(rng.choices(drawn, k=count), field.type)
        return random_array(rng, field.type, count)

    return pa.table([column(field) for field in SCHEMA], schema=SCHEMA)


class Queries:
    def __init__(self, rng, tables):
        self._rng, self._tables, self._pick = rng, tables, rng.choice

    def query(self):
        """Return a query, and whether it fixes the order of its rows."""
        shapes = [self._grouping] * 4 + [self._top, self._join] * 2 + [self._nested, self._rows]
        shape = self._pick(shapes)
        return shape(), shape == self._top

    def _rows(self):
        columns = self._pick(["*", self._columns(), f"distinct {self._columns()}"])
        return f"select {columns} from {self._from()}"

    def _grouping(self):
        keys = self._rng.sample(
            [*SCHEMA.names[1:], "k % 2", "year(day)", "upper(s)"], self._pick([0, 0, 1, 1, 2])
        )
        calls = [self._aggregate() for _ in range(self._rng.randint(1, 3))]
        text = f"select {', '.join(keys + calls)} from {self._from()}"
        if keys:
            listed = ", ".join(keys)
            text += " group by " + self._pick([listed, listed, "all", f"rollup ({listed})"])
        return text + self._pick(["", "", "", " having count(*) > 2"])

    def _top(self):
        order = [
            f"{name} {self._pick(['asc', 'desc'])} {self._pick(['', 'nulls first', 'nulls last'])}"
            for name in self._rng.sample(SCHEMA.names, self._rng.randint(1, 2))
        ]
        limit = f"limit {self._pick([0, 1, 3, 10, 1000])} offset {self._pick([0, 0, 2])}"
        if self._rng.random() < 0.3:
            return f"select {order[0].split()[0]} from {self._from()} order by {order[0]} {limit}"
        return (
            f"select {self._columns()} from {self._from()} order by {', '.join(order)}, id {limit}"
        )

    def _join(self):
        kind, (left, right) = self._pick(_JOINS), self._pick(_KEYS)
        equals = self._pick(["=", "=", "=", "is not distinct from"])
        text = f"{self._side()} l {kind} {self._side()} r on l.{left} {equals} r.{right}"
        if self._rng.random() < 0.4:
            text += f" and {self._condition(self._pick(['l.', 'r.']))}"
        sides = ["l."] if kind in ("semi join", "anti join") else ["l.", "r."]
        if self._rng.random() < 0.3:
            text += f" {self._pick(_JOINS[:5])} {self._side()} m on m.id = {self._pick(sides)}k"
            sides.append("m.")
        columns = ", ".join(f"count({side}id), sum({side}id)" for side in sides)
        where = self._pick(["true", self._condition(self._pick(sides))])
        return f"select count(*), {columns} from {text} where {where}"

    def _nested(self):
        (left, right), table = self._pick(_KEYS), self._pick(self._tables)
        inner = f"{self._pick(self._tables)} r where {self._condition('r.')}"
        matching = f"from {inner} and r.{right} = l.{left}"
        return self._pick(
            [
                f"select id from {table} where {left} in (select {right} from {inner})",
                f"select id from {table} where {left} not in (select {right} from {inner})",
                f"select id, {left} in (select {right} from {inner}) from {table}",
                f"select id from {table} l where exists ({matching})",
                f"select id from {table} l where not exists ({matching})",
                f"select id, (select count(*) {matching}) from {table} l",
                f"select id from {table} where {left} = (select max({right}) from {inner})",
                f"select * from ({self._grouping()}), (select count(*) from {inner})",
                f"select {left} from {self._from()} union select {right} from {inner}",
                f"with c as (from {self._from()}) select count(*), sum(l.id) from c l join c r "
                f"on l.{left} = r.{right} where {self._condition('r.')}",
            ]
        )

    def _side(self):
        table = self._pick(self._tables)
        return self._pick([table, f"(from {self._from()})", f"(from {table} order by id limit 9)"])

    def _from(self):
        return self._pick(self._tables) + self._pick(["", *[f" where {self._condition()}"] * 2])

    def _columns(self):
        return ", ".join(self._rng.sample(SCHEMA.names, self._rng.randint(1, 3)))

    def _aggregate(self):
        name = self._pick(SCHEMA.names)
        sums = [f"{function}({self._number()})" for function in ("sum", "sum", "avg", "max")]
        return self._pick(["count(*)", f"count({name})", f"min({name})", f"max({name})", *sums])

    def _number(self):
        """Floats meet only operands that keep their sums exact."""
        exact = ["f", "x", "k", "id", *_LITERALS]
        pool = self._pick([exact, ["id", "k", "big", "cents", "wide", "cents", "2", "1.5"]])
        text = self._pick([name for name in pool if name in _NUMBERS])
        for _ in range(self._pick([0, 1, 1, 2])):
            text = f"({text} {self._pick('+-*')} {self._pick(pool)})"
        return self._pick([text, text, f"-{text}"])

    def _condition(self, prefix="", depth=2):
        if depth and self._rng.random() < 0.4:
            left, right = (self._condition(prefix, depth - 1) for _ in "lr")
            forms = ["({} and {})", "({} or {})", "not ({} or {})", "(({} and {}) is not true)"]
            return self._pick(forms).format(left, right)
        field = self._pick(list(SCHEMA))
        name, (one, other) = prefix + field.name, (self._value(field) for _ in "ab")
        negation, operator = self._pick(["", "not "]), self._pick(["=", "<>", "<", "<=", ">", ">="])
        tests = [
            *[f"{name} {operator} {one}"] * 4,
            f"{one} {operator} {name}",
            f"({name} {negation}between {one} and {other})",
            f"{name} {negation}in ({one}, {other}{self._pick(['', '', ', null'])})",
            f"({name} is {negation}null)",
            f"({name} is {negation}distinct from {one})",
            f"{prefix}s {negation}{self._pick(['like', 'ilike'])} '{self._pick(_PATTERNS)}'",
            f"{prefix}k + 1 {operator} {prefix}id",
        ]
        return self._pick(tests)

    def _value(self, field):
        if field.name in _NUMBERS and self._rng.random() < 0.4:
            return self._pick(_LITERALS)
        if field.name in ("day", "moment") and self._rng.random() < 0.3:
            return self._pick(["timestamp '1970-01-01 00:00:01'", "date '1970-01-01'"])
        value = self._pick(_SMALL.get(field.name) or VALUES[field.type])
        if isinstance(value, bytes):
            return f"from_hex('{value.hex()}')"
        if isinstance(value, str | float | date | datetime):
            return "'" + str(value).replace("'", "''") + "'"
        return f"{value:f}" if isinstance(value, Decimal) else str(value)
