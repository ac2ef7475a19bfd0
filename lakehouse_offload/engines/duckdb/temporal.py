"""DuckDB's casts and functions of dates and times, in the kernel's terms."""

from collections.abc import Callable

import pyarrow as pa

from lakehouse_offload.engines.duckdb.database import local_times
from lakehouse_offload.engines.duckdb.expressions import (
    INSTANT,
    INSTANT_NS,
    Call,
    Constant,
    Expression,
    arrow_type,
)
from lakehouse_offload.filters import times
from lakehouse_offload.filters.times import DAY, MONTHS, SECOND, WIDTHS, Zone
from lakehouse_offload.model import expression as kernel
from lakehouse_offload.model import functions

_PARTS = {name: name for name in ("year", "quarter", "month", "day", "hour", "minute", "second")}
_PARTS |= {"dayofmonth": "day", "dayofyear": "day_of_year", "isodow": "iso_weekday"}
_PARTS |= dict.fromkeys(("dayofweek", "weekday"), "weekday_from_sunday")
_PARTS |= {"week": "iso_week", "weekofyear": "iso_week", "isoyear": "iso_year"}
_NAMES = {"dayname": "%A", "monthname": "%B"}
_EPOCHS = {"epoch_ms": 1000, "epoch_us": 1}
_INSTANTS = (INSTANT, INSTANT_NS)
_IN_NANOSECONDS = ("TIMESTAMP_NS", INSTANT_NS)
_MOMENTS = ("DATE", "TIMESTAMP", INSTANT, *_IN_NANOSECONDS)
# Buckets count from 3 January 2000, a Monday, or from the start of that month.
_BUCKET_ORIGIN, _BUCKET_MONTH = 10_959 * DAY, 360


class Temporal:
    def __init__(self, value: Callable[[Expression], kernel.Expression], time_zone: str) -> None:
        self._value, self._time_zone = value, time_zone

    def translated(self, call: Call) -> kernel.Expression | None:
        kind = call.type.name
        match call.name, call.arguments:
            case _ if kind in _IN_NANOSECONDS and call.name != "OPERATOR_CAST":
                return None
            case "OPERATOR_CAST", (moment,):
                return self._cast(moment, call)
            case "to_timestamp", (number,) if number.type.name == "DOUBLE":
                real = kernel.arithmetic(
                    "*", self._value(number), kernel.literal(1e6), pa.float64()
                )
                whole = kernel.to_integer(functions.rounded(real, "half_even"), pa.int64())
                return _checked(whole, call)
            case "epoch_ms", (number,) if (number.type.name, kind) == ("BIGINT", "TIMESTAMP"):
                return _checked(times.multiply(self._value(number), 1000), call)
            case _, (moment, *others) if moment.type.name in _MOMENTS:
                return self._of_moment(call, moment, others)
            case _, (Constant(bytes(word)), *moments) if _are_moments(moments):
                return self._in_unit(call, word.decode(), moments)
            case "time_bucket", (Call("interval", options=width), moment) if _are_moments([moment]):
                # Without a zone as an argument, even an instant's buckets are those of UTC.
                micros, fixed = self._micros(moment), width["days"] * DAY + width["micros"]
                if width["months"] > 0 and not (width["days"] or width["micros"]):
                    start = times.floor_to_months(micros, width["months"], _BUCKET_MONTH)
                    return _checked(start, call)
                if not width["months"] and 0 < fixed < 2**60:
                    return _checked(times.floor_to(micros, fixed, _BUCKET_ORIGIN), call)
        return None

    def _cast(self, moment: Expression, call: Call) -> kernel.Expression | None:
        if not (moment.type.name == "DATE" or _is_timestamp(moment)):
            return None
        # Functions drop nanoseconds. Casts round them, but for an instant's to a date.
        rounds = moment.type.name != INSTANT_NS or call.type.name == INSTANT
        match call.type.name:
            case name if name == "DATE" or (name == "TIMESTAMP" and rounds):
                return _typed(self._wall(moment, rounds), call)
            case "TIMESTAMP_NS" if moment.type.name in ("TIMESTAMP_S", "TIMESTAMP_MS", "TIMESTAMP"):
                return _typed(self._micros(moment, rounds), call)
            case "TIME" if moment.type.name == "TIMESTAMP":
                return _typed(times.modulo(self._wall(moment, rounds), DAY), call)
            case "VARCHAR" if moment.type.name == "DATE":
                return times.formatted(self._wall(moment, rounds), "%Y-%m-%d")
            case name if name == INSTANT:
                micros = self._micros(moment, rounds)
                return _typed(
                    micros if self._is_instant(moment) else self._zone().instant(micros), call
                )
        return None

    def _of_moment(
        self, call: Call, moment: Expression, others: list[Expression]
    ) -> kernel.Expression | None:
        kind, is_instant = call.type.name, moment.type.name in _INSTANTS
        match call.name, others:
            case name, [] if name in _PARTS and kind == "BIGINT":
                return times.part(self._wall(moment), _PARTS[name])
            case name, [] if name in _NAMES:
                return times.formatted(self._wall(moment), _NAMES[name])
            case "strftime", [Constant(bytes(pattern))]:
                return times.formatted(self._wall(moment), pattern.decode())
            case name, [] if name in _EPOCHS and moment.type.name not in _IN_NANOSECONDS:
                return times.round_divide(self._micros(moment), _EPOCHS[name])
            case "epoch", [] if kind == "DOUBLE" and moment.type.name != "TIMESTAMP_NS":
                return _seconds(self._micros(moment), is_instant)
            case (("+" | "-"), [Call("interval", options=span)]) if kind in _MOMENTS:
                micros = (span["days"] * DAY + span["micros"]) * (1 if call.name == "+" else -1)
                # An instant's day is 24 hours only where clocks never change.
                varies = span["months"] or (is_instant and span["days"] and self._zone().edges)
                if not varies and abs(micros) < 2**60:
                    return _checked(times.add(self._micros(moment), micros), call)
            case (("+" | "-"), [days]) if (kind, days.type.name) == ("DATE", "INTEGER"):
                step = times.multiply(kernel.cast(self._value(days), pa.int64()), DAY)
                moved = kernel.arithmetic(call.name, self._micros(moment), step, pa.int64())
                return _checked(moved, call)
            case "-", [other] if (kind, moment.type.name, other.type.name) == (
                "BIGINT",
                "DATE",
                "DATE",
            ):
                return self._difference("day", other, moment)
        return None

    def _in_unit(
        self, call: Call, word: str, moments: list[Expression]
    ) -> kernel.Expression | None:
        unit = word.lower().removesuffix("s")
        match call.name, moments:
            case (("date_trunc" | "datetrunc"), [moment]) if unit in WIDTHS | MONTHS:
                if moment.type.name not in _INSTANTS:
                    return _typed(times.truncated(self._micros(moment), unit), call)
                zone = self._zone()
                if WIDTHS.get(unit, DAY) >= WIDTHS["hour"]:
                    return _typed(zone.instant(times.truncated(self._wall(moment), unit)), call)
                # Smaller units keep the instant's offset, where clocks show a time twice.
                if not any(offset % WIDTHS[unit] for offset in zone.offsets):
                    return _typed(times.truncated(zone.known(self._micros(moment)), unit), call)
            case (("date_diff" | "datediff"), [start, end]) if start.type == end.type:
                if unit in WIDTHS | MONTHS and unit != "week":
                    is_plain = start.type.name not in _INSTANTS or not self._zone().edges
                    if is_plain or WIDTHS.get(unit, DAY) <= SECOND:
                        return self._difference(unit, start, end)
            case "timezone", [moment] if moment.type.name != "DATE":
                zone, micros = times.zone_named(word, local_times), self._micros(moment)
                is_instant = moment.type.name in _INSTANTS
                return _typed(zone.wall(micros) if is_instant else zone.instant(micros), call)
        return None

    def _difference(self, unit: str, start: Expression, end: Expression) -> kernel.Expression:
        """Count the units' boundaries that lie between two times."""
        counts = [
            times.floor_divide(times.months(micros), MONTHS[unit])
            if unit in MONTHS
            else times.floor_divide(micros, WIDTHS[unit])
            for micros in map(self._micros, (end, start))
        ]
        return kernel.arithmetic("-", counts[0], counts[1], pa.int64())

    def _micros(self, moment: Expression, rounds: bool = False) -> kernel.Expression:
        return times.to_micros(self._value(moment), rounds)

    def _wall(self, moment: Expression, rounds: bool = False) -> kernel.Expression:
        micros = self._micros(moment, rounds)
        return self._zone().wall(micros) if self._is_instant(moment) else micros

    def _is_instant(self, moment: Expression) -> bool:
        return bool(getattr(self._value(moment).type, "tz", None))

    def _zone(self) -> Zone:
        return times.zone_named(self._time_zone, local_times)


def _are_moments(arguments: list[Expression]) -> bool:
    return bool(arguments) and all(one.type.name in _MOMENTS for one in arguments)


def _is_timestamp(moment: Expression) -> bool:
    stored = getattr(moment, "arrow_type", pa.null())
    return moment.type.name.startswith("TIMESTAMP") or bool(pa.types.is_timestamp(stored))


def _seconds(micros: kernel.Expression, is_instant: bool) -> kernel.Expression:
    """DuckDB rounds an instant's milliseconds and its microseconds apart."""

    def divided(number: kernel.Expression, divisor: float) -> kernel.Expression:
        real = kernel.cast(number, pa.float64())
        return kernel.arithmetic("/", real, kernel.literal(divisor), pa.float64())

    if not is_instant:
        return divided(micros, 1e6)
    whole, rest = times.floor_divide(micros, 1000), times.modulo(micros, 1000)
    return kernel.arithmetic("+", divided(whole, 1e3), divided(rest, 1e6), pa.float64())


def _typed(micros: kernel.Expression, call: Call) -> kernel.Expression:
    return times.from_micros(micros, arrow_type(call.type))


def _checked(micros: kernel.Expression, call: Call) -> kernel.Expression:
    """It fails outside the years that the kernel knows, and so long before DuckDB's infinities."""
    return _typed(times.to_micros(times.from_micros(micros, pa.timestamp("us"))), call)
