"""Tuple filters as the SQL that deltalake's DataFusion engine takes them to mean."""

from typing import Any

from lakehouse_offload.formats.delta.host import value_text

_COMPARISONS = {"=": "=", "==": "=", "!=": "!=", "<": "<", "<=": "<=", ">": ">", ">=": ">="}
_NULL_TESTS = {"=": "IS NULL", "!=": "IS NOT NULL"}


def tuples_as_sql(filters: list[Any]) -> str:
    """A list of tuples is their AND, and a list of such lists is an OR of those."""
    groups = filters if all(isinstance(group, list) for group in filters) else [filters]
    if not all(groups):
        raise ValueError("a list of conditions is empty; give no filter to match all rows")
    return " OR ".join(f"({' AND '.join(map(_condition, group))})" for group in groups)


def _condition(given: Any) -> str:
    if not (isinstance(given, tuple) and len(given) == 3 and isinstance(given[0], str)):
        raise ValueError(f"{given!r} is not a (column, operator, value) tuple")
    name, operator, value = given
    column, is_listed = _quoted(name, '"'), isinstance(value, list | tuple | set | range)
    if operator in ("in", "not in") and is_listed:
        return _membership(column, list(value), operator == "not in")
    if operator not in _COMPARISONS or is_listed:
        raise ValueError(
            f"in {given!r:.200}, use one of {', '.join(_COMPARISONS)} with a value, "
            "or `in` or `not in` with a list"
        )
    operator = _COMPARISONS[operator]
    if value is None and operator in _NULL_TESTS:
        return f"{column} {_NULL_TESTS[operator]}"
    return f"{column} {operator} {_literal(value)}"


def _membership(column: str, values: list[Any], negated: bool) -> str:
    """None finds nulls in an `in` list. In a `not in` list it is SQL's NULL, and keeps no row."""
    if negated:
        return f"{column} NOT IN ({', '.join(map(_literal, values))})" if values else "TRUE"
    listed = [_literal(value) for value in values if value is not None]
    tests = [f"{column} IN ({', '.join(listed)})"] if listed else []
    if len(listed) < len(values):
        tests.append(f"{column} IS NULL")
    return f"({' OR '.join(tests)})" if tests else "FALSE"


def _literal(value: Any) -> str:
    if value is None:
        return "NULL"
    return str(value) if isinstance(value, int | float) else _quoted(value_text(value), "'")


def _quoted(text: str, mark: str) -> str:
    return mark + text.replace(mark, 2 * mark) + mark
