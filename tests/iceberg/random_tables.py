"""Random schemas, evolutions, partitionings, deletes and filters, from a seed."""

import itertools
import random

from pyiceberg import expressions as e
from pyiceberg import types as t
from pyiceberg.schema import Schema

from tests.iceberg.builder import TableBuilder
from tests.iceberg.samples import COMPARISONS, UNARY, VALUES, literals_of, transforms_of

PROMOTIONS = {
    t.IntegerType(): t.LongType(),
    t.FloatType(): t.DoubleType(),
    t.DecimalType(5, 2): t.DecimalType(18, 2),
    t.DateType(): t.TimestampType(),
}
DEFAULTS = {t.IntegerType(): 9, t.LongType(): 10, t.StringType(): "ab", t.BooleanType(): True}


class RandomTable:
    def __init__(self, folder, seed, versions=(1, 2, 2, 3, 3)):
        self.random = random.Random(seed)
        self.ids = itertools.count(1)
        schema = Schema(self.field(depth=3), *self.struct(depth=0).fields, *self.struct(1).fields)
        version, row_group_rows = (
            self.random.choice(versions),
            self.random.choice([2, 7, 99]),
        )
        self.builder = TableBuilder(folder, schema, version, row_group_rows)
        steps = [self.append, self.append, self.evolve, self.evolve, self.repartition]
        if version > 1:
            steps += [self.delete_positions, self.delete_keys, self.delete_keys]
        for step in [self.append, *self.random.choices(steps, k=9), self.append, self.evolve]:
            step()

    def field(self, depth, name=None, default=False):
        field_id = next(self.ids)
        kind = self.type(depth)
        initial = DEFAULTS.get(kind) if default and kind.is_primitive else None
        return t.NestedField(field_id, name or f"c{field_id}", kind, initial_default=initial)

    def struct(self, depth):
        return t.StructType(*(self.field(depth + 1) for _ in range(self.random.randint(1, 3))))

    def type(self, depth):
        shape = self.random.random() if depth < 3 else 1
        if shape < 0.25:
            return self.struct(depth)
        if shape < 0.35:
            return t.ListType(next(self.ids), self.type(depth + 1), element_required=False)
        if shape < 0.42:
            key_id, value_id = next(self.ids), next(self.ids)
            return t.MapType(key_id, t.StringType(), value_id, self.type(depth + 1), False)
        return self.random.choice([*VALUES, *PROMOTIONS, *DEFAULTS])

    def value(self, kind):
        if self.random.random() < 0.15:
            return None
        size = self.random.randrange(3)
        if isinstance(kind, t.StructType):
            return self.row(kind)
        if isinstance(kind, t.ListType):
            return [self.value(kind.element_type) for _ in range(size)]
        if isinstance(kind, t.MapType):
            return [(f"k{n}", self.value(kind.value_type)) for n in range(size)]
        # Each append draws from a narrow range, so that statistics decide something.
        values = VALUES[kind]
        start = int(self.focus * len(values))
        return self.random.choice(values[start : start + 3])

    def row(self, struct):
        return {field.name: self.value(field.field_type) for field in struct.fields}

    def columns(self, struct=None, prefix=""):
        """Yield the name and type of everything that a filter can test."""
        for field in (struct or self.builder.schema).fields:
            yield prefix + field.name, field.field_type
            if isinstance(field.field_type, t.StructType):
                yield from self.columns(field.field_type, f"{prefix}{field.name}.")

    def primitives(self):
        return [(name, kind) for name, kind in self.columns() if kind.is_primitive]

    def append(self):
        self.focus = self.random.random()
        schema = self.builder.schema
        self.builder.append([self.row(schema) for _ in range(self.random.randint(1, 20))])

    def repartition(self):
        sources = self.random.choices(self.primitives(), k=self.random.randrange(3))
        self.builder.partition_by(*((n, self.random.choice(transforms_of(k))) for n, k in sources))

    def delete_positions(self):
        self.builder.delete_positions(lambda _: self.random.random() < 0.15)

    def delete_keys(self):
        names = [n for n, k in self.primitives() if not isinstance(k, t.FloatType | t.DoubleType)]
        if names and (live := self.builder.live_rows()):
            keys = self.random.sample(names, self.random.randint(1, min(3, len(names))))
            rows = self.random.choices(live, k=2)
            self.builder.delete_keys(keys, rows, everywhere=self.random.random() < 0.5)

    def evolve(self):
        evolved = self.evolved(self.builder.schema.as_struct(), 0, field_id=None)
        self.builder.evolve(Schema(*evolved.fields))

    def evolved(self, kind, depth, field_id):
        if isinstance(kind, t.ListType):
            element = self.evolved(kind.element_type, depth + 1, kind.element_id)
            return t.ListType(kind.element_id, element, element_required=False)
        if isinstance(kind, t.MapType):
            value = self.evolved(kind.value_type, depth + 1, kind.value_id)
            return t.MapType(kind.key_id, kind.key_type, kind.value_id, value, False)
        if isinstance(kind, t.StructType):
            fields = [self.evolved_field(field, depth + 1) for field in kind.fields]
            fields = [field for field in fields if field]
            if not fields or self.random.random() < 0.4:
                fields.append(self.field(depth + 1, default=True))
            self.random.shuffle(fields)
            return t.StructType(*fields)
        partitioned = any(spec.fields_by_source_id(field_id) for spec in self.builder.specs)
        if kind == t.DateType() and (partitioned or self.builder.version < 3):
            return kind
        return PROMOTIONS.get(kind, kind) if self.random.random() < 0.4 else kind

    def evolved_field(self, field, depth):
        change = self.random.random()
        needed = {1, *(part.source_id for part in self.builder.specs[-1].fields)}
        if change < 0.2 and not needed & Schema(field).field_ids:
            return self.field(depth, field.name) if change < 0.1 else None
        name = f"renamed{next(self.ids)}" if change > 0.8 else field.name
        kind = self.evolved(field.field_type, depth, field.field_id)
        return t.NestedField(field.field_id, name, kind, initial_default=field.initial_default)

    def filter(self, depth=0):
        shape = self.random.random() + 0.2 * depth
        if shape < 0.45:
            return self.random.choice([e.And, e.Or])(self.filter(depth + 1), self.filter(depth + 1))
        if self.random.random() < 0.2:
            return e.Not(self.filter(depth + 1))
        name, kind = self.random.choice(list(self.columns()))
        test = self.random.random()
        if test < 0.2 or not kind.is_primitive:
            return self.random.choice(UNARY)(name)
        values = self.random.choices(literals_of(kind), k=3)
        if test < 0.45:
            return self.random.choice([e.In, e.NotIn])(name, values)
        if test < 0.6 and kind == t.StringType():
            return self.random.choice([e.StartsWith, e.NotStartsWith])(name, values[0][:2])
        return self.random.choice(COMPARISONS)(name, values[0])

    def selection(self):
        names = sorted(self.builder.schema.column_names)
        return tuple(
            self.random.choices([name for name in names if not name.endswith(".key")], k=2)
        )
