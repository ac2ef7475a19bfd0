"""Finds in a parse tree how partial aggregates could get from a table to the SELECT that merges
them: through joins, plain subqueries, CTEs that are used once, and UNION ALL. They travel as extra
columns, so no route is taken on which the query could see those."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from lakehouse_offload.engines.duckdb.reach import name_of
from lakehouse_offload.engines.duckdb.shapes import Node, nodes_in


@dataclass(frozen=True, eq=False)
class Route:
    tables: tuple[Node, ...]
    """One for each branch of a union."""
    selects: tuple[Node, ...] = ()
    """Those that must list the extra columns."""
    aliases: tuple[str, ...] = ()
    ends_in_extras: bool = True
    """If not, they change the positions of other columns."""


class Routes:
    def __init__(
        self, nodes: Sequence[Node], stored: Sequence[Node], aggregates: Collection[str]
    ) -> None:
        """`nodes` are all those of a query, and `stored` its names of tables other than CTEs."""
        self._stored = set(map(id, stored))
        self._aggregates = aggregates
        self._counts_columns = any(node["type"] == "POSITIONAL_REFERENCE" for node in nodes)
        self._values = {n["column_names"][-1].lower() for n in nodes if n["type"] == "COLUMN_REF"}
        # A mark in a correlated subquery would keep DuckDB from pushing down the outer filters.
        inner = nodes_in([node for node in nodes if node.get("class") == "SUBQUERY"])
        self._within_expressions = set(map(id, inner))
        ctes = [cte for node in nodes if "cte_map" in node for cte in node["cte_map"]["map"]]
        defined = Counter(cte["key"].lower() for cte in ctes)
        named = (node for node in nodes if node["type"] == "BASE_TABLE")
        used = Counter(name_of(node).lower() for node in named if id(node) not in self._stored)
        self._ctes = {
            name: cte["value"]["query_node"]
            for cte in ctes
            if defined[name := cte["key"].lower()] == used[name] == 1
            if cte["value"].get("aliases") == []
            and "type" in (cte["value"].get("query_node") or ())
        }

    def into(self, block: Node) -> list[Route]:
        if id(block) in self._within_expressions:
            return []
        if self._counts_columns or _has_star_in_condition(block):
            return []
        # A table's name stands for its whole row.
        found = self._from_table(block["from_table"])
        return [route for route in found if self._values.isdisjoint(route.aliases)]

    def _from_table(self, table: Node) -> Iterator[Route]:
        if table["type"] == "JOIN":
            for side in ("left", "right"):
                found = self._from_table(table[side])
                yield from (replace(route, ends_in_extras=False) for route in found)
        elif table["type"] in ("BASE_TABLE", "SUBQUERY"):
            alias = (table["alias"] or table.get("table_name", "unnamed_subquery")).lower()
            is_cte = table["type"] == "BASE_TABLE"
            if is_cte and (id(table) in self._stored or name_of(table).lower() not in self._ctes):
                yield Route((table,), (), (alias,))
                return
            query = self._ctes[name_of(table).lower()] if is_cte else table["subquery"].get("node")
            for route in self._from_query(query) if query else ():
                if route.ends_in_extras or table.get("column_name_alias") == []:
                    yield replace(route, aliases=(*route.aliases, alias))

    def _from_query(self, query: Node) -> Iterator[Route]:
        if query["type"] == "SET_OPERATION_NODE" and query["setop_type"] == "UNION":
            branches = query["children"] or [query["left"], query["right"]]
            found = [list(self._from_query(branch)) for branch in branches]
            if query["setop_all"] and all(len(r) == 1 and r[0].ends_in_extras for r in found):
                yield Route(
                    tuple(table for (route,) in found for table in route.tables),
                    tuple(select for (route,) in found for select in route.selects),
                    tuple(alias for (route,) in found for alias in route.aliases),
                )
        if query["type"] != "SELECT_NODE" or query["group_expressions"] or query["modifiers"]:
            return
        items = query["select_list"]
        parts = list(nodes_in([items, query["having"]], into_subqueries=False))
        stars = [part for part in parts if part["type"] == "STAR"]
        is_plain = all(star in items and star.get("columns") is False for star in stars)
        is_grouped = any(part.get("function_name") in self._aggregates for part in parts)
        if is_grouped or not is_plain or len(stars) > 1 or _has_star_in_condition(query):
            return
        for route in self._from_table(query["from_table"]):
            if not stars:
                yield Route(route.tables, (*route.selects, query), route.aliases)
            elif str(stars[0].get("relation_name")).lower() in ("", route.aliases[-1]):
                yield replace(route, ends_in_extras=route.ends_in_extras and stars[0] is items[-1])


def _has_star_in_condition(select: Node) -> bool:
    parts = nodes_in([select["where_clause"], select["from_table"]], into_subqueries=False)
    return any(part["type"] == "STAR" for part in parts)
