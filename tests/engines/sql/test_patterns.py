"""LIKE and regular expressions match in the kernel just what they match in DuckDB."""

import random

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lakehouse_offload as lo
from lakehouse_offload.engines.duckdb import patterns
from lakehouse_offload.model.predicate import Matches
from lakehouse_offload.scan.run.executor import Scan
from tests.engines.sql.answers import Oracle, explained

LETTERS = [*"aabAKkiIs1_%!-&^]. \n\v\\", *"é\u212a\u0130\u017f\u0663\u00a0🙂"]
LIKE_PARTS = [*"aKi%%__!.\\\né", "!%", "!!"]
REGEX_PARTS = [
    *"aabks1é.*+?|^$() -&",
    *[r"\d", r"\w", r"\s", r"\W", r"\S", r"\b", r"\.", r"\\", r"\n", r"\]", r"\pL", "(?:", "(?i)"],
    *["[a-k]", "[^a]", r"[\w-]", "[a&&b]", "[-^]", "[]a]", r"[^\s]", "[[:alpha:]]", "{2}", "{1,}"],
]


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    rng = random.Random(0)
    rows = pa.table({"s": ["".join(rng.choices(LETTERS, k=n % 5)) for n in range(1500)] + [None]})
    pq.write_table(rows, path := tmp_path_factory.mktemp("texts") / "t.parquet")
    return lo.open_parquet(path), Oracle(t=rows).connection


def check(texts, translated, condition, *arguments):
    """Return whether the kernel took the pattern."""
    table, connection = texts
    try:
        found = connection.execute(f"select s from t where {condition}", arguments).fetchall()
    except duckdb.Error:
        return False
    if translated is None:
        return False
    scan = Scan(table.source, table.source.columns, Matches(("s",), translated.encode()))
    assert scan.to_table()["s"].to_pylist() == [text for (text,) in found], (condition, arguments)
    return True


def test_random_like_patterns(texts):
    rng, taken = random.Random(1), 0
    for _ in range(300):
        pattern = "".join(rng.choices(LIKE_PARTS, k=rng.randrange(5)))
        operator, escape = rng.choice(["like", "ilike"]), rng.choice(["", "!", "\\"])
        translated = patterns.from_like(pattern, escape, operator == "ilike")
        taken += check(texts, translated, f"s {operator} ? escape ?", pattern, escape)
    assert taken > 200


def test_random_regular_expressions(texts):
    rng, taken = random.Random(2), 0
    for _ in range(600):
        pattern = "".join(rng.choices(REGEX_PARTS, k=rng.randrange(5)))
        whole, options = rng.random() < 0.3, rng.choice(["", "", "i", "s"])
        function = "regexp_full_match" if whole else "regexp_matches"
        translated = patterns.from_re2(pattern, options, whole)
        taken += check(texts, translated, f"{function}(s, ?, ?)", pattern, options)
    assert taken > 250


def test_a_pattern_that_would_backtrack_for_ever_is_pushed_and_ends(tmp_path):
    pq.write_table(pa.table({"s": ["a" * 5000, "aab"]}), tmp_path / "t.parquet")
    query = "select s from t where regexp_full_match(s, '(a+)+b')"
    lines = explained(query, t=lo.open_parquet(tmp_path))
    assert {"Filter: s matches /^(?:(a+)+b)$/", "Rows: 1"} <= set(lines)


def test_a_pattern_too_large_for_the_kernel_stays_in_duckdb(texts):
    query = "select s from t where regexp_matches(s, '^(.{900})?$')"
    assert "Not pushed: a filter on s" in explained(query, t=texts[0])
