"""The parser agrees with pyiceberg's, and filters have no limit of length."""

import functools
import pickle

import pytest
from pyiceberg import expressions as e
from pyiceberg.expressions import parser
from pyparsing import ParseException

import lakehouse_offload as lo
from lakehouse_offload.formats.iceberg.filter_text import to_expression
from lakehouse_offload.model.predicate import MAX_PREDICATE_DEPTH


@pytest.mark.parametrize(
    "text",
    [
        *(f"x {op} 1 or -1.50 {op} x" for op in ("<", "<=", ">", ">=", "=", "==", "!=", "<>")),
        "a = 1 or b = 2 AND NOT c = 3 Or d = 4",
        "not (a = 1 or not not b = 2) and (((c = 3)))",
        "x between 1 and 2 and y between 'a' and 'b'",
        "x in (1, +2, -3) or y not in ('a', 'b') or z in (1.5) or w in (true, false)",
        "x is null or x is not null or x is nan or x IS NOT NaN",
        r"x like 'a%' or x not like 'b%' or x like 'c\%' or x not like 'd' or x like 'e\%f%'",
        r"x = 'it''s' or x = 'a\'b' or x = '' or x = 'é😀 or (' or x = 'a\\'",
        '"a b".c = .5 and a . b$ = 1. and _x = TRUE and true = y',
        "notes = 1 and order = 2 and date = '2024-01-31' and in = 3 and true_x = 4",
        "\n x=1\r\n",
        "true",
        "FALSE",
    ],
)
def test_text_gives_pyicebergs_expression(text):
    assert to_expression(text) == parser.parse(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("true and größe = 1", e.EqualTo("größe", 1)),
        ("x = DATE '2024-01-31'", e.EqualTo("x", "2024-01-31")),
        ("x = 'a\tb'", e.EqualTo("x", "a\tb")),
        ('"a.b" = 1', e.EqualTo("a.b", 1)),
        ("x not between 1 and 2", e.Or(e.LessThan("x", 1), e.GreaterThan("x", 2))),
        ("(" * 5000 + "x = 1" + ")" * 5000, e.EqualTo("x", 1)),
    ],
    ids=lambda value: str(value)[:30],
)
def test_more_forms_that_users_type(text, expected):
    assert to_expression(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected a column at character 1, found the end"),
        ("x >", "expected a number, .* found the end"),
        ("x = null", "IS NULL"),
        ('x = "a"', "single quotes at character 5"),
        ("x = 'open", "at character 5"),
        ("(x = 1", r"AND, OR or '\)'"),
        ("x = 1)", "AND, OR or the end"),
        ("x = 1 y = 2", "at character 7"),
        ("x in ()", "at character 7"),
        ("x + 1 = 2", "expected a comparison"),
        ("x = 1; \x1b[2J", r"\\x1b"),
    ],
)
def test_malformed_text_is_our_error_and_pyicebergs(text, message):
    with pytest.raises(lo.OffloadError, match=message) as caught:
        to_expression(text)
    assert isinstance(caught.value, ParseException)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def ranges():
    return [e.And(e.GreaterThan("id", 3 * n), e.LessThan("id", 3 * n + 2)) for n in range(2000)]


@pytest.mark.parametrize(
    "row_filter",
    [
        lambda: functools.reduce(e.Or, (e.EqualTo("id", 3 * n + 1) for n in range(2000))),
        lambda: functools.reduce(e.Or, ranges()),
        lambda: e.Not(functools.reduce(e.And, map(e.Not, ranges()))),
        lambda: " or ".join(f"id = {3 * n + 1}" for n in range(2000)),
        lambda: e.In("id", range(1, 300_000, 3)),
        lambda: f"id in ({', '.join(map(str, range(1, 300_000, 3)))})",
    ],
    ids=["ors", "ors-of-ands", "negated-ands", "ors-as-text", "in", "in-as-text"],
)
def test_long_filters(offload, create, row_filter):
    table = offload(create(id=[None, 0, 1, 2, 4, 5998, 5999, 400_000]))
    assert table.scan(row_filter()).to_arrow()["id"].to_pylist() == [1, 4, 5998]


def alternating(levels):
    text = "id = 1"
    for level in range(levels):
        text = f"id > 0 and ({text})" if level % 2 else f"id < -{level} or ({text})"
    return text


def test_alternation_works_up_to_its_limit(offload, create):
    table = offload(create(id=[-1000, 0, 1, 2]))
    assert table.scan(alternating(MAX_PREDICATE_DEPTH)).to_arrow()["id"].to_pylist() == [1]
    with pytest.raises(lo.OffloadError, match="levels deep"):
        table.scan(alternating(2000)).to_arrow()
