"""Seeded random columns with awkward values, and random filters on them in two languages."""

import functools
import math
import operator
from datetime import date, datetime, timezone
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

_MOMENTS = [
    datetime(1969, 12, 31, 23, 59, 59, 999_999),
    datetime(1901, 2, 3, 4, 5, 6, 7),
    datetime(1970, 1, 1),
    datetime(2024, 2, 29, 12, 0, 0, 123_456),
    datetime(2024, 2, 29, 12, 0, 0, 123_999),
]
_FLOATS = [0.0, -0.0, 1.0, -2.5, 0.1, 3.4, 1e30, math.nan, -math.nan, math.inf, -math.inf]
VALUES = {
    pa.bool_(): [True, False],
    pa.int8(): [-128, -1, 0, 1, 127],
    pa.int32(): [-(2**31), -7, 0, 1, 2, 2**31 - 1],
    pa.int64(): [-(2**63), -1, 0, 1, 5, 2**53 + 1, 2**63 - 1],
    pa.float32(): _FLOATS,
    pa.float64(): _FLOATS,
    pa.decimal128(7, 2): [Decimal(t) for t in ("-99999.99", "0.00", "0.07", "1.50", "99999.99")],
    pa.decimal128(38, 0): [Decimal(n) for n in (-(10**37), 0, 2**63, 10**19 + 1, 10**38 - 1)],
    pa.decimal128(38, 18): [Decimal(t) for t in ("-1.000000000000000001", "0", "123456789.1e-9")],
    pa.string(): [
        "",
        "a",
        "a%",
        "ab",
        "it's",
        "é",
        "x" * 32 + "🙂",
        "x" * 70,
        "x" * 70 + "y",
        "中",
    ],
    pa.binary(): [b"", b"\0", b"a", b"\xff\xfe"],
    pa.date32(): [date(1900, 1, 1), date(1969, 12, 31), date(1970, 1, 1), date(2024, 2, 29)],
    pa.timestamp("us"): _MOMENTS,
    pa.timestamp("us", "UTC"): [moment.replace(tzinfo=timezone.utc) for moment in _MOMENTS],
}
_OPERATORS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def random_array(rng, kind, length):
    """Draw from few values, so that statistics differ between files and row groups."""
    mask = pa.array([rng.random() < 0.15 for _ in range(length)], pa.bool_())
    if pa.types.is_struct(kind):
        children = [random_array(rng, field.type, length) for field in kind]
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=mask)
    if pa.types.is_list(kind) or pa.types.is_map(kind):
        offsets = [0]
        for is_null in mask.to_pylist():
            offsets.append(offsets[-1] + (0 if is_null else rng.randrange(3)))
        if pa.types.is_list(kind):
            values = random_array(rng, kind.value_type, offsets[-1])
            return pa.ListArray.from_arrays(offsets, values, kind, mask=mask)
        keys = pa.array(range(offsets[-1]), kind.key_type)
        items = random_array(rng, kind.item_type, offsets[-1])
        return pa.MapArray.from_arrays(offsets, keys, items, kind, mask=mask)
    drawn = rng.choices([*VALUES[kind], None], k=rng.randint(1, 4))
    return pa.array(rng.choices(drawn, k=length), kind)


def leaves(fields, parent=()):
    """Yield the path and type of each column or struct field that a filter can test."""
    for field in fields:
        yield (*parent, field.name), field.type
        if pa.types.is_struct(field.type):
            yield from leaves(field.type, (*parent, field.name))


def random_filter(rng, schema, depth=2):
    """Return a pyarrow expression and SQL text of the same shape. Their meanings may differ."""
    if depth == 0 or rng.random() < 0.3:
        return _random_test(rng, *rng.choice(list(leaves(schema))))
    if rng.random() < 0.3:
        expression, text = random_filter(rng, schema, depth - 1)
        template = rng.choice(["NOT ({})", "NOT ({})", "({}) IS NOT TRUE", "({}) IS NULL"])
        return ~expression, template.format(text)
    expressions, texts = zip(*(random_filter(rng, schema, depth - 1) for _ in "ab"), strict=True)
    join, word = rng.choice([(operator.and_, " AND "), (operator.or_, " OR ")])
    return functools.reduce(join, expressions), word.join(f"({text})" for text in texts)


def _random_test(rng, path, kind):
    field, name = pc.field(*path), ".".join(f'"{part}"' for part in path)
    draw = rng.random()
    if draw < 0.12 or kind not in VALUES:
        return field.is_null(), f"{name} IS NULL"
    if draw < 0.25 and pa.types.is_floating(kind):
        return field.is_nan(), f"isnan({name})"
    if draw < 0.35 and kind == pa.string():
        prefix = rng.choice(["a", "x" * 33, "é"])
        return pc.starts_with(field, prefix), f"{name} LIKE '{prefix}{rng.choice(['%', '%y'])}'"
    if draw < 0.5:
        # Beside other terms, DataFusion rewrites lists in ways that change its answer for -0.0.
        pool = [v for v in VALUES[kind] if not (isinstance(v, float) and v == 0)]
        values = rng.choices(pool, k=rng.randint(1, 5))
        listed = ", ".join(sql_literal(value) for value in values)
        return field.isin(pa.array(values + [None] * (draw < 0.2), kind)), f"{name} IN ({listed})"
    value, (sign, compare) = rng.choice(VALUES[kind]), rng.choice(list(_OPERATORS.items()))
    return compare(field, pa.scalar(value, kind)), f"{name} {sign} {sql_literal(value)}"


def sql_literal(value):
    if isinstance(value, float) and not math.isfinite(value):
        return f"CAST('{value}' AS DOUBLE)"
    if isinstance(value, bool | int | float):
        return repr(value)
    if isinstance(value, bytes):
        return f"X'{value.hex()}'"
    text = f"{value:f}" if isinstance(value, Decimal) else str(value)
    return "'" + text.replace("'", "''") + "'"


def filtered_by_datafusion(rows, text):
    """Have the host apply the whole text to rows in memory, with no statistics."""
    from lakehouse_offload.filters.datafusion import datafusion_residual

    kept = datafusion_residual(text, rows.schema).apply(iter(rows.to_batches()))
    return pa.Table.from_batches(kept, rows.schema)
