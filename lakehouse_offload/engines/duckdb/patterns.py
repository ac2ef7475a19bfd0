"""DuckDB's tests of text: LIKE patterns and RE2 regular expressions, in the kernel's syntax."""

import re
from collections.abc import Sequence

from lakehouse_offload.filters.operands import Operand
from lakehouse_offload.filters.operands import literal_pattern as literal
from lakehouse_offload.filters.truth import UNTRANSLATED, Truth
from lakehouse_offload.model.values import Literal

_PREFIXES = ("prefix", "starts_with", "^@")
_SUFFIXES = ("suffix", "ends_with")
_LIKES = {"~~": False, "like_escape": False, "~~*": True, "ilike_escape": True}
"""With whether each ignores case."""
_REGEXES = ("regexp_matches", "regexp_full_match")
TESTS = {"contains", *_PREFIXES, *_SUFFIXES, *_LIKES, *_REGEXES}

# Where the two syntaxes differ, these spell out what RE2 means.
_SETS = {"d": "0-9", "s": r"\t\n\f\r ", "w": "0-9A-Za-z_"}
_CONTROLS = {"f": "\f", "n": "\n", "r": "\r", "t": "\t"}
# Beside a letter's two cases, the characters that DuckDB lowers to it.
_ALSO_LOWERS_TO = {"i": "\u0130", "k": "\u212a"}
_REPEAT = re.compile(r"(?:[*+?]|\{(?:0|[1-9]\d{0,2})(?:,(?:0|[1-9]\d{0,2})?)?\})\??", re.ASCII)
_MEMBER = r"\\[!-/:-@\[-`{-~fnrt]|[^\\\[\]-]"
_CLASS = re.compile(rf"\[(\^?)(-?)((?:\\[dsw]|(?:{_MEMBER})(?:-(?:{_MEMBER}))?)*)(-?)\]")
_CLASS_ITEM = re.compile(rf"\\([dsw])|({_MEMBER})(?:-({_MEMBER}))?")
_LITERAL = re.compile(r"\\[!-/:-@\[-`{-~fnrt]|[^\\\[\]{}()|*+?^$.]")
_OPERATOR = re.compile(r"\(\?:|\((?!\?)|[)|^$.]")


def text_test(name: str, operand: Operand, values: Sequence[Literal | None]) -> Truth:
    texts = [value.decode() for value in values if isinstance(value, bytes)]
    match texts if len(texts) == len(values) else None:
        case [text] if name in _PREFIXES:
            return operand.starts_with(text.encode())
        case [text] if name in _SUFFIXES:
            return operand.ends_with(text)
        case [text] if name == "contains":
            return operand.contains(text)
        case [text, *escape] if name in _LIKES:
            return operand.matches(from_like(text, "".join(escape), _LIKES[name]))
        case [text, *options] if name in _REGEXES:
            return operand.matches(from_re2(text, "".join(options), name == "regexp_full_match"))
    return UNTRANSLATED


def from_like(pattern: str, escape: str = "", ignore_case: bool = False) -> str | None:
    """Return None where the meaning is not certain."""
    if len(escape.encode()) > 1 or (ignore_case and (escape.isalpha() or not pattern.isascii())):
        return None
    parts, characters = [], iter(pattern)
    for character in characters:
        if character != escape and character in "%_":
            parts.append(".*" if character == "%" else ".")
            continue
        if character == escape and not (character := next(characters, "")):
            return None
        if ignore_case and character.isalpha():
            others = _ALSO_LOWERS_TO.get(character.lower(), "")
            parts.append(f"[{character.lower()}{character.upper()}{others}]")
        else:
            parts.append(literal(character))
    # An open end needs no anchor, and then the kernel searches for the fixed text directly.
    start = "" if parts[:1] == [".*"] and parts.pop(0) else "^"
    end = "" if (parts[-1:] == [".*"] and parts.pop()) or not (start or parts) else "$"
    return f"(?s){start}{''.join(parts)}{end}"


def from_re2(pattern: str, options: str = "", whole: bool = False) -> str | None:
    """Translate literals, classes, groups, anchors and repeats. None for anything else."""
    if pattern.startswith("(?i)"):
        pattern, options = pattern[4:], options + "i"
    # The two libraries may know different versions of Unicode's case tables.
    if set(options) - set("is") or ("i" in options and not pattern.isascii()):
        return None
    parts, position, may_repeat = [], 0, False
    while position < len(pattern):
        if may_repeat and (found := _REPEAT.match(pattern, position)):
            part, size = found[0], len(found[0])
        elif atom := _atom(pattern, position):
            part, size = atom
        else:
            return None
        may_repeat = part not in ("(", "(?:", "|", "^", "$") and not _REPEAT.fullmatch(part)
        parts.append(part)
        position += size
    flags = "".join(sorted(set(options)))
    body = f"(?{flags}:{''.join(parts)})"
    return f"^{body}$" if whole else body


def _atom(pattern: str, position: int) -> tuple[str, int] | None:
    """Return the translation of what starts here, and its length."""
    if found := _OPERATOR.match(pattern, position):
        return found[0], len(found[0])
    if found := _LITERAL.match(pattern, position):
        return _character(found[0]), len(found[0])
    if found := _CLASS.match(pattern, position):
        negation, first_dash, members, last_dash = found.groups()
        items = [
            _SETS[name] if name else _character(low) + (f"-{_character(high)}" if high else "")
            for name, low, high in _CLASS_ITEM.findall(members)
        ]
        items += [literal("-")] * bool(first_dash or last_dash)
        return (f"[{negation}{''.join(items)}]", len(found[0])) if members else None
    escaped = pattern[position + 1 : position + 2] if pattern[position] == "\\" else ""
    if escaped == "b":
        return r"(?-u:\b)", 2
    if escaped and escaped in "dswDSW":
        return f"[{'^' * escaped.isupper()}{_SETS[escaped.lower()]}]", 2
    return None


def _character(text: str) -> str:
    return literal(_CONTROLS.get(text[1], text[1]) if len(text) == 2 else text)
