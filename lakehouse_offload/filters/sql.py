"""Filters written as SQL text, with the meaning that DataFusion gives them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from sqlglot import Dialect, ParseError, TokenError, exp, tokens
from sqlglot.tokenizer_core import Token, TokenType

from lakehouse_offload.errors import InvalidInputError
from lakehouse_offload.filters.datafusion import datafusion_residual
from lakehouse_offload.filters.operands import FloatOrder
from lakehouse_offload.filters.split import RowFilter
from lakehouse_offload.filters.sql_literals import coerce_as_datafusion, coerce_exactly
from lakehouse_offload.filters.sql_tree import SqlRules, SqlTranslator
from lakehouse_offload.filters.truth import UNTRANSLATED
from lakehouse_offload.model.columns import find_column, schema_of
from lakehouse_offload.model.predicate import all_of
from lakehouse_offload.model.source import Source

DATAFUSION = SqlRules(
    FloatOrder.SIGNED_NAN, coerce_as_datafusion, like_escape="\\", hashed_list_size=4
)
EXACT_DECIMALS = replace(DATAFUSION, coerce=coerce_exactly, hashed_list_size=None)
"""For text that no host library has a claim on: `price = 99999.99` means what it says."""

_CLOSED_BY = {
    TokenType.L_PAREN: TokenType.R_PAREN,
    TokenType.L_BRACKET: TokenType.R_BRACKET,
    TokenType.L_BRACE: TokenType.R_BRACE,
    TokenType.CASE: TokenType.END,
}


class _FilterDialect(Dialect):
    class Tokenizer(tokens.Tokenizer):
        IDENTIFIERS: ClassVar = ['"', "`"]
        HEX_STRINGS: ClassVar = [("x'", "'"), ("X'", "'")]


def parse_filter(source: Source, text: str, rules: SqlRules = EXACT_DECIMALS) -> RowFilter:
    """Translate a SQL condition on the source's columns. Names are case-sensitive."""
    translator = SqlTranslator(source.columns, rules)
    pushed, left_over = [], []
    for conjunct in _conjuncts(_tokens(text)):
        tree = _parsed(conjunct, text)
        truth = UNTRANSLATED if tree is None else translator.translate(tree)
        pushed.append(truth.true)
        if not truth.exact:
            left_over.append(conjunct)
    if not left_over:
        return RowFilter(all_of(pushed))
    words = {token.text.lower() for conjunct in left_over for token in conjunct}
    tested = schema_of(column for column in source.columns if column.name.lower() in words)
    condition = " AND ".join(text[part[0].start : part[-1].end + 1] for part in left_over)
    try:
        return RowFilter(all_of(pushed), datafusion_residual(condition, tested))
    except InvalidInputError:
        # The engine saw only the tested columns, so it cannot suggest a name.
        for tree in filter(None, (_parsed(part, text) for part in left_over)):
            for column in tree.find_all(exp.Column):
                find_column(source.columns, (column.parts[0].name,))
        raise


def _tokens(text: str) -> list[Token]:
    if not isinstance(text, str):
        raise InvalidInputError(f"a SQL filter is text, not {type(text).__name__}")
    try:
        text.encode()
        found = _FilterDialect().tokenize(text)
    except (TokenError, UnicodeError) as error:
        raise InvalidInputError(
            f"cannot parse the filter {text[:200]!r}: check that its quotes are closed"
        ) from error
    while found and found[-1].token_type is TokenType.SEMICOLON:
        found.pop()
    if not found:
        raise InvalidInputError("the filter is empty; pass none to read all rows")
    return found


def _conjuncts(found: list[Token]) -> list[list[Token]]:
    """Split at each top-level AND, so that what the host evaluates is the user's own text."""
    parts: list[list[Token]] = [[]]
    awaited: list[TokenType] = []
    in_between = has_or = False
    for token in found:
        kind = token.token_type
        if kind in _CLOSED_BY:
            awaited.append(_CLOSED_BY[kind])
        elif awaited:
            if kind is awaited[-1]:
                awaited.pop()
        elif kind is TokenType.R_PAREN:
            raise InvalidInputError(
                f"the parenthesis at character {token.start + 1} of the filter was never opened"
            )
        elif kind is TokenType.AND and not in_between:
            parts.append([])
            continue
        elif kind in (TokenType.BETWEEN, TokenType.AND):
            in_between = kind is TokenType.BETWEEN
        elif kind is TokenType.OR:
            has_or = True
        parts[-1].append(token)
    return parts if all(parts) and not has_or else [found]


def _parsed(conjunct: Sequence[Token], text: str) -> exp.Expr | None:
    try:
        trees = _FilterDialect().parser().parse_into(exp.Condition, list(conjunct), text)
    except (ParseError, RecursionError):
        return None  # DataFusion may know the syntax; if not, it says what is wrong.
    return trees[0] if len(trees) == 1 else None
