"""Finds the subqueries and CTEs that only filter and compute between a grouping and its table.

Partial aggregates can pass through those as extra columns.
"""

from collections import Counter
from collections.abc import Collection, Iterator

from lakehouse_offload.engines.duckdb.shapes import Node, objects_in

_OTHER_CLAUSES = ("modifiers", "group_expressions", "having", "qualify", "sample")
# What DuckDB calls a subquery that has no alias.
_UNNAMED = {"unnamed_subquery"}


def layered_blocks(root: Node, aggregates: Collection[str]) -> Iterator[tuple[Node, list[Node]]]:
    """Yield each SELECT that cannot refer to an outer query, with such layers under it, if any."""
    nodes = list(objects_in(root))
    defined = Counter(cte["key"].lower() for one in nodes for cte in _ctes(one))
    used = Counter(_table_name(one) for one in nodes if one.get("type") == "BASE_TABLE")
    bodies = {cte["key"].lower(): _body(cte["value"]) for cte in _ctes(root)}
    single = {name: body for name, body in bodies.items() if defined[name] == used[name] == 1}
    for block in (root, *bodies.values()):
        layers: list[Node] = []
        upper = block
        while upper and upper["type"] == "SELECT_NODE" and len(layers) <= len(nodes):
            table = upper["from_table"]
            if table["type"] == "SUBQUERY":
                lower = table["subquery"].get("node")
            elif table["type"] == "BASE_TABLE" and _table_name(table) not in defined:
                if block and layers and not _counts_columns([block, *layers]):
                    yield block, layers
                break
            else:
                lower = single.get(_table_name(table)) if table["type"] == "BASE_TABLE" else None
            if not lower or table["sample"] or not _is_plain(lower, aggregates):
                break
            layers.append(upper := lower)


def _ctes(node: Node) -> list[Node]:
    return list(node["cte_map"]["map"]) if "cte_map" in node else []


def _body(cte: Node) -> Node | None:
    """None for a CTE that renames its columns, or has an unknown shape."""
    body = cte.get("query_node")
    return body if cte.get("aliases") == [] and isinstance(body, dict) and "type" in body else None


def _table_name(table: Node) -> str:
    return ".".join(table["qualified_name"]["path"]).lower()


def _is_plain(block: Node, aggregates: Collection[str]) -> bool:
    if block["type"] != "SELECT_NODE" or any(block[key] for key in _OTHER_CLAUSES):
        return False
    items = [one for one in block["select_list"] if not _is_plain_star(one)]
    return block["aggregate_handling"] == "STANDARD_HANDLING" and not any(
        one.get("type") == "STAR" or one.get("distinct") or one.get("function_name") in aggregates
        for one in objects_in(items)
    )


def _is_plain_star(item: Node) -> bool:
    changes = ("columns", "expr", "replace_list", "rename_list")
    return item["type"] == "STAR" and not any(item.get(key, True) for key in changes)


def _counts_columns(blocks: list[Node]) -> bool:
    """Tell whether extra columns could be seen: by position, or in a whole row."""
    tables = [block["from_table"] for block in blocks]
    names = {(table["alias"] or table.get("table_name", "")).lower() for table in tables}
    clauses = [value for block in blocks for key, value in block.items() if key != "cte_map"]
    return any(table.get("column_name_alias", True) for table in tables) or any(
        one.get("type") == "POSITIONAL_REFERENCE"
        or (one.get("type") == "COLUMN_REF" and one["column_names"][-1].lower() in names | _UNNAMED)
        for one in objects_in(clauses)
    )
