//! A row's values as a FlexBuffer. The flexbuffers crate builds them; its reader indexes without
//! checks and panics on damaged bytes, so they are read here.

use flexbuffers::{Blob, Builder, BuilderOptions, MapBuilder, Pushable, VectorBuilder};

/// A row, and the deepest schema within it.
const MAX_DEPTH: usize = 66;

#[derive(Clone, Copy)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(&'a [u8]),
    Blob(&'a [u8]),
    Vector(Vector<'a>),
    Map(Map<'a>),
}

#[derive(Clone, Copy)]
pub struct Vector<'a> {
    buffer: &'a [u8],
    start: usize,
    width: usize,
    pub length: usize,
    /// The type of every element; without one, each has its own after the last element.
    kind: Option<u8>,
}

#[derive(Clone, Copy)]
pub struct Map<'a> {
    keys: Vector<'a>,
    values: Vector<'a>,
}

mod kind {
    pub const NULL: u8 = 0;
    pub const INT: u8 = 1;
    pub const FLOAT: u8 = 3;
    pub const KEY: u8 = 4;
    pub const STRING: u8 = 5;
    pub const MAP: u8 = 9;
    pub const VECTOR: u8 = 10;
    pub const VECTOR_INT: u8 = 11;
    pub const VECTOR_FLOAT: u8 = 13;
    pub const VECTOR_INT2: u8 = 16;
    pub const VECTOR_FLOAT4: u8 = 24;
    pub const BLOB: u8 = 25;
    pub const BOOL: u8 = 26;
    pub const VECTOR_BOOL: u8 = 36;
}

/// `None`, here and below, means that the bytes are malformed.
pub fn root(buffer: &[u8]) -> Option<Map<'_>> {
    let (rest, &[packed, width]) = buffer.split_last_chunk()?;
    match value_at(rest, rest.len().checked_sub(width as usize)?, width as usize, packed)? {
        Value::Map(map) => Some(map),
        _ => None,
    }
}

fn unsigned(buffer: &[u8], at: usize, width: usize) -> Option<u64> {
    Some(match *buffer.get(at..at.checked_add(width)?)? {
        [a] => a as u64,
        [a, b] => u16::from_le_bytes([a, b]) as u64,
        [a, b, c, d] => u32::from_le_bytes([a, b, c, d]) as u64,
        ref eight => u64::from_le_bytes(eight.try_into().ok()?),
    })
}

fn size(buffer: &[u8], at: usize, width: usize) -> Option<usize> {
    usize::try_from(unsigned(buffer, at, width)?).ok().filter(|&size| size <= buffer.len())
}

fn pointee(buffer: &[u8], at: usize, width: usize) -> Option<usize> {
    at.checked_sub(size(buffer, at, width)?)
}

fn value_at(buffer: &[u8], at: usize, own_width: usize, packed: u8) -> Option<Value<'_>> {
    let word = unsigned(buffer, at, own_width)?;
    match (packed >> 2, own_width) {
        (kind::NULL, _) => Some(Value::Null),
        (kind::BOOL, _) => Some(Value::Bool(word != 0)),
        (kind::INT, _) => {
            let unused = 64 - 8 * own_width;
            Some(Value::Int((word << unused) as i64 >> unused))
        }
        (kind::FLOAT, 4) => Some(Value::Float(f32::from_bits(word as u32).into())),
        (kind::FLOAT, 8) => Some(Value::Float(f64::from_bits(word))),
        (kind, _) => indirect(buffer, pointee(buffer, at, own_width)?, 1 << (packed & 3), kind),
    }
}

fn indirect(buffer: &[u8], start: usize, width: usize, kind: u8) -> Option<Value<'_>> {
    let length = || size(buffer, start.checked_sub(width)?, width);
    let vector = |length, kind| Vector { buffer, start, width, length, kind };
    Some(match kind {
        kind::STRING => Value::Text(buffer.get(start..start + length()?)?),
        kind::BLOB => Value::Blob(buffer.get(start..start + length()?)?),
        kind::VECTOR => Value::Vector(vector(length()?, None)),
        kind::VECTOR_INT => Value::Vector(vector(length()?, Some(kind::INT))),
        kind::VECTOR_FLOAT => Value::Vector(vector(length()?, Some(kind::FLOAT))),
        kind::VECTOR_BOOL => Value::Vector(vector(length()?, Some(kind::BOOL))),
        kind::VECTOR_INT2..=kind::VECTOR_FLOAT4 => {
            let code = kind - kind::VECTOR_INT2;
            Value::Vector(vector(2 + code as usize / 3, Some(kind::INT + code % 3)))
        }
        kind::MAP => {
            let values = vector(length()?, None);
            let prefix = start.checked_sub(3 * width)?;
            let keys = Vector {
                start: pointee(buffer, prefix, width)?,
                width: size(buffer, prefix + width, width).filter(|&width| width <= 8)?,
                kind: Some(kind::KEY),
                ..values
            };
            Value::Map(Map { keys, values })
        }
        _ => return None,
    })
}

impl<'a> Vector<'a> {
    pub fn get(&self, index: usize) -> Option<Value<'a>> {
        let packed = match self.kind {
            Some(kind) => kind << 2,
            None => *self.buffer.get(self.start + self.length * self.width + index)?,
        };
        value_at(self.buffer, self.start + index * self.width, self.width, packed)
    }
}

impl<'a> Map<'a> {
    /// The inner `None` means that the map has no such key.
    pub fn find(&self, label: &[u8]) -> Option<Option<Value<'a>>> {
        let (mut low, mut high) = (0, self.keys.length);
        while low < high {
            let middle = (low + high) / 2;
            match self.key(middle)?.iter().cmp(label) {
                std::cmp::Ordering::Less => low = middle + 1,
                std::cmp::Ordering::Greater => high = middle,
                std::cmp::Ordering::Equal => return self.values.get(middle).map(Some),
            }
        }
        Some(None)
    }

    fn key(&self, index: usize) -> Option<&'a [u8]> {
        let Vector { buffer, start, width, .. } = self.keys;
        let rest = buffer.get(pointee(buffer, start + index * width, width)?..)?;
        rest.get(..rest.iter().position(|&byte| byte == 0)?)
    }

    fn entry(&self, index: usize) -> Option<(&'a str, Value<'a>)> {
        Some((str::from_utf8(self.key(index)?).ok()?, self.values.get(index)?))
    }
}

/// A row's map, if all that it holds is sound and no part of it is shared: through sharing, a few
/// bytes could stand for a row of any size.
pub fn verified(buffer: &[u8]) -> Option<Map<'_>> {
    let map = root(buffer)?;
    verify(Value::Map(map), MAX_DEPTH, &mut buffer.len()).map(|()| map)
}

fn verify(value: Value, depth: usize, bytes_left: &mut usize) -> Option<()> {
    let content = if let Value::Text(bytes) | Value::Blob(bytes) = value { bytes.len() } else { 0 };
    *bytes_left = bytes_left.checked_sub(1 + content)?;
    match value {
        Value::Text(bytes) => str::from_utf8(bytes).ok().map(drop),
        Value::Vector(vector) => (0..vector.length)
            .try_for_each(|index| verify(vector.get(index)?, depth.checked_sub(1)?, bytes_left)),
        Value::Map(map) => {
            let mut previous = None;
            (0..map.keys.length).try_for_each(|index| {
                let (key, value) = map.entry(index)?;
                *bytes_left = bytes_left.checked_sub(key.len())?;
                (previous.replace(key) < Some(key)).then_some(())?;
                verify(value, depth.checked_sub(1)?, bytes_left)
            })
        }
        _ => Some(()),
    }
}

pub fn builder() -> Builder {
    Builder::new(BuilderOptions::SHARE_NONE)
}

/// `row` with the top-level values of `changes`. Both come from [`verified`].
pub fn patched(row: Map, changes: Map) -> Option<Vec<u8>> {
    let mut merged = std::collections::BTreeMap::new();
    for map in [row, changes] {
        for index in 0..map.keys.length {
            let (key, value) = map.entry(index)?;
            merged.insert(key, value);
        }
    }
    let mut builder = builder();
    let mut out = builder.start_map();
    for (key, value) in merged {
        copy(value, Place::Field(&mut out, key))?;
    }
    out.end_map();
    Some(builder.take_buffer())
}

fn copy(value: Value, mut place: Place) -> Option<()> {
    match value {
        Value::Null => place.push(()),
        Value::Bool(flag) => place.push(flag),
        Value::Int(number) => place.push(number),
        Value::Float(number) => place.push(number),
        Value::Text(bytes) => place.push(str::from_utf8(bytes).ok()?),
        Value::Blob(bytes) => place.push(Blob(bytes)),
        Value::Vector(vector) => {
            let mut out = place.start_vector();
            for index in 0..vector.length {
                copy(vector.get(index)?, Place::Element(&mut out))?;
            }
        }
        Value::Map(map) => {
            let mut out = place.start_map();
            for index in 0..map.keys.length {
                let (key, value) = map.entry(index)?;
                copy(value, Place::Field(&mut out, key))?;
            }
        }
    }
    Some(())
}

/// Where the next value of a FlexBuffer under construction goes.
pub enum Place<'a, 'b> {
    Field(&'a mut MapBuilder<'b>, &'a str),
    Element(&'a mut VectorBuilder<'b>),
}

impl Place<'_, '_> {
    pub fn push(&mut self, value: impl Pushable) {
        match self {
            Self::Field(map, key) => map.push(key, value),
            Self::Element(vector) => vector.push(value),
        }
    }

    pub fn start_vector(&mut self) -> VectorBuilder<'_> {
        match self {
            Self::Field(map, key) => map.start_vector(key),
            Self::Element(vector) => vector.start_vector(),
        }
    }

    pub fn start_map(&mut self) -> MapBuilder<'_> {
        match self {
            Self::Field(map, key) => map.start_map(key),
            Self::Element(vector) => vector.start_map(),
        }
    }
}
