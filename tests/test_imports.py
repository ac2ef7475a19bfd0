"""Imports point one way, as the table in docs/architecture.md says."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "lakehouse_offload"


def imports_between_parts():
    found = defaultdict(set)
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    name = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".").split(".")
                    if name[0] == PACKAGE.name and name[1:2] not in ([], [part]):
                        found[part].add(name[1])
    return found


def documented_levels():
    table = (ROOT / "docs/architecture.md").read_text().partition("| Package | Job |")[2]
    rows = table.partition("\n\n")[0].splitlines()[2:]
    return {
        name: level
        for level, row in enumerate(rows)
        for name in re.findall(r"`(\w+)`", row.split("|")[1])
    }


def test_no_parts_import_each_other():
    graphlib.TopologicalSorter(imports_between_parts()).prepare()


def test_no_import_points_up_the_documented_table():
    levels = documented_levels()
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} <= set(levels)
    assert not [
        (part, other)
        for part, others in imports_between_parts().items()
        for other in others
        if {part, other} <= set(levels) and levels[other] < levels[part]
    ]
