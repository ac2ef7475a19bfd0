"""Gives an object of pyiceberg our behaviour while it stays an instance of its own class."""

from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


def mix_into(instance: object, mixin: type[T]) -> T:
    """Make `instance` one of `mixin` too, and return it."""
    if not isinstance(instance, mixin):
        bases: tuple[type, type] = mixin, type(instance)
        instance.__class__ = _mixed(*bases)
    assert isinstance(instance, mixin)
    return instance


@cache
def _mixed(mixin: type, base: type) -> type:
    if issubclass(mixin, base):
        return mixin

    def reduce(self: object, _protocol: int) -> tuple[Any, ...]:
        # Pickle cannot find this class by its name.
        return _empty, (mixin, base), super(mixed, self).__reduce_ex__(2)[2]  # type: ignore[arg-type]

    members = {"__module__": mixin.__module__, "__reduce_ex__": reduce}
    mixed = type(base)(f"Offloaded{base.__name__}", (mixin, base), members)
    return mixed


def _empty(mixin: type, base: type) -> object:
    return object.__new__(_mixed(mixin, base))
