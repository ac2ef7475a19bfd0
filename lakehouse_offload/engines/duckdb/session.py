"""What the statements of a text have changed so far, as far as pushdown must know."""

from collections import Counter
from collections.abc import Mapping

from lakehouse_offload.engines.duckdb.database import Database
from lakehouse_offload.engines.duckdb.statements import Statement
from lakehouse_offload.engines.duckdb.syntax import View
from lakehouse_offload.engines.duckdb.tables import Table

# These change no value, or only what shows in a plan.
_HARMLESS_SETTINGS = (
    *("timezone", "default_order", "default_null_order", "null_order", "integer_division"),
    *("threads", "worker_threads", "memory_limit", "max_memory", "preserve_insertion_order"),
    *("temp_directory", "max_temp_directory_size", "enable_progress_bar", "progress_bar_time"),
    *("enable_progress_bar_print", "explain_output", "file_search_path", "home_directory"),
    *("time", "variable"),
)
_SCOPES = ("global", "session", "local")


class Session:
    """A database of its own, in which every table is also known by its name."""

    def __init__(self, tables: Mapping[str, Table]) -> None:
        self.database = Database()
        self.database.name_tables({name: table.dataset for name, table in tables.items()})
        self.views: dict[str, View] = {}
        self.obstacle = ""
        """Why statements now run as they are written."""
        self.has_macros = False
        self._ours = self._known = self.database.relations()
        self._defined: dict[tuple[str, ...], View] = {}

    def ran(self, statement: Statement) -> None:
        verb = statement.words[0]
        if verb in ("begin", "start"):
            self.obstacle = "it follows the start of a transaction"
        elif verb in ("create", "drop", "alter"):
            self.has_macros |= bool({"macro", "function"} & set(statement.words[:5]))
            self._follow_relations(statement)
        elif verb == "use":
            self.obstacle = "USE changed what names mean"
        elif verb in ("set", "pragma"):
            name = next(word for word in statement.words[1:] if word not in _SCOPES)
            if name not in _HARMLESS_SETTINGS:
                self.obstacle = f"the setting {name} was changed"

    def _follow_relations(self, statement: Statement) -> None:
        now = self.database.relations()
        if any(now.get(path) != text for path, text in self._ours.items()):
            self.obstacle = "the name of a table was given to something else"
        for path in {*now, *self._known}:
            if now.get(path) != self._known.get(path):
                self._defined.pop(path, None)
                if path in now and statement.creates == "view" and statement.before:
                    self._defined[path] = View(statement.query, self.database.column_names(path))
        self._known = now
        uses = Counter(name.lower() for *_, name in now)
        self.views = {
            name.lower(): view
            for (database, schema, name), view in self._defined.items()
            if database in ("memory", "temp") and schema == "main" and uses[name.lower()] == 1
        }
