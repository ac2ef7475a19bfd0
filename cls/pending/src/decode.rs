//! FlexBuffers to Arrow, a column at a time, in the types of the schema being read.

use std::sync::Arc;

use arrow_array::types::{
    Date32Type, Decimal128Type, Float32Type, Float64Type, Int8Type, Int16Type, Int32Type, Int64Type,
};
use arrow_array::{
    Array, ArrayRef, ArrowPrimitiveType, BinaryArray, BooleanArray, FixedSizeBinaryArray,
    ListArray, MapArray, NullArray, PrimitiveArray, RecordBatch, RecordBatchOptions, StringArray,
    StructArray, make_array,
};
use arrow_buffer::{NullBuffer, OffsetBuffer};
use arrow_schema::{DataType, Schema};
use offload_kernel::{Error, Result};
use offload_rows::flex::{self, Value};

use crate::damaged;
use crate::fields::{Layout, Node, scale_of};

const SECONDS_PER_DAY: i128 = 86_400;

/// `rows` are the maps that [`flex::root`] gives.
pub fn decode_rows(layout: &Layout, rows: &[Value]) -> Result<RecordBatch> {
    let arrays = layout.columns.iter().map(|node| decode_field(node, rows));
    batch_of(layout, arrays.collect::<Result<_>>()?, rows.len())
}

pub fn batch_of(layout: &Layout, arrays: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let fields: Vec<_> = layout.columns.iter().map(|node| node.field.clone()).collect();
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(Arc::new(Schema::new(fields)), arrays, &options)?)
}

/// One field of each of `parents`; null where the parent is.
pub fn decode_field<'a>(node: &'a Node, parents: &[Value<'a>]) -> Result<ArrayRef> {
    let label = node.label.as_bytes();
    let default = match &node.default {
        Some(row) => flex::root(row).and_then(|row| row.find(label)?).ok_or_else(damaged)?,
        None => Value::Null,
    };
    let field = |parent: &Value<'a>| match parent {
        Value::Null => Some(Value::Null),
        Value::Map(map) => Some(map.find(label)?.unwrap_or(default)),
        _ => None,
    };
    decode(node, &parents.iter().map(field).collect::<Option<Vec<_>>>().ok_or_else(damaged)?)
}

pub fn decode(node: &Node, values: &[Value]) -> Result<ArrayRef> {
    let kind = node.field.data_type();
    let column = Column { node, values };
    let nulls = || {
        let valid = values.iter().map(|value| !matches!(value, Value::Null));
        Some(NullBuffer::from_iter(valid)).filter(|nulls| nulls.null_count() > 0)
    };
    Ok(match (kind, &node.children[..]) {
        (DataType::Null, _) => Arc::new(NullArray::new(values.len())),
        (DataType::Boolean, _) => Arc::new(column.collect::<_, BooleanArray>(flag)?),
        (DataType::Int8, _) => column.primitive::<Int8Type>(integer)?,
        (DataType::Int16, _) => column.primitive::<Int16Type>(integer)?,
        (DataType::Int32, _) => column.primitive::<Int32Type>(integer)?,
        (DataType::Int64, _) => column.primitive::<Int64Type>(integer)?,
        (DataType::Date32, _) => column.primitive::<Date32Type>(integer)?,
        (DataType::Float32, _) => column.primitive::<Float32Type>(|v| Some(float(v)? as f32))?,
        (DataType::Float64, _) => column.primitive::<Float64Type>(float)?,
        (&DataType::Decimal128(precision, scale), _) => {
            let limit = 10u128.saturating_pow(precision.into());
            let fitted = |value| unscaled(value, scale, 1).filter(|n| n.unsigned_abs() < limit);
            column.primitive::<Decimal128Type>(fitted)?
        }
        (DataType::Timestamp(unit, _) | DataType::Time64(unit), _) => {
            let ticks = |value| unscaled(value, scale_of(unit), SECONDS_PER_DAY)?.try_into().ok();
            column.primitive::<Int64Type>(ticks)?
        }
        (DataType::Utf8, _) => {
            Arc::new(StringArray::try_from_binary(column.collect::<_, BinaryArray>(bytes)?)?)
        }
        (DataType::Binary, _) => Arc::new(column.collect::<_, BinaryArray>(bytes)?),
        (&DataType::FixedSizeBinary(size), _) => {
            let all = column.collect::<_, Vec<_>>(bytes)?.into_iter();
            Arc::new(FixedSizeBinaryArray::try_from_sparse_iter_with_size(all, size)?)
        }
        (DataType::Struct(fields), children) => {
            let arrays = children.iter().map(|child| decode_field(child, values));
            let arrays = arrays.collect::<Result<_>>()?;
            Arc::new(StructArray::try_new_with_length(
                fields.clone(),
                arrays,
                nulls(),
                values.len(),
            )?)
        }
        (DataType::List(field), [element]) => {
            let (offsets, [elements]) = column.flattened()?;
            let elements = decode(element, &elements)?;
            Arc::new(ListArray::try_new(field.clone(), offsets, elements, nulls())?)
        }
        (DataType::Map(entries, sorted), [key, value]) => {
            let (offsets, [keys, items]) = column.flattened()?;
            let fields = vec![key.field.clone(), value.field.clone()];
            let arrays = vec![decode(key, &keys)?, decode(value, &items)?];
            let pairs = StructArray::try_new(fields.into(), arrays, None)?;
            Arc::new(MapArray::try_new(entries.clone(), offsets, pairs, nulls(), *sorted)?)
        }
        _ => return Err(Error::invalid(format!("row objects cannot hold {kind}"))),
    })
}

struct Column<'a> {
    node: &'a Node,
    values: &'a [Value<'a>],
}

impl<'a> Column<'a> {
    fn collect<T, A: FromIterator<Option<T>>>(
        &self,
        convert: impl Fn(Value<'a>) -> Option<T>,
    ) -> Result<A> {
        let converted = self.values.iter().map(|&value| match value {
            Value::Null => Some(None),
            _ => convert(value).map(Some),
        });
        let all: Vec<_> = converted.collect::<Option<_>>().ok_or_else(|| self.misfit())?;
        Ok(all.into_iter().collect())
    }

    fn primitive<T: ArrowPrimitiveType>(
        &self,
        convert: impl Fn(Value<'a>) -> Option<T::Native>,
    ) -> Result<ArrayRef> {
        let data = self.collect::<_, PrimitiveArray<T>>(convert)?.into_data().into_builder();
        Ok(make_array(data.data_type(self.node.field.data_type().clone()).build()?))
    }

    /// The elements of all vectors, dealt in turn to `N` lists, and where each row's begin.
    fn flattened<const N: usize>(&self) -> Result<(OffsetBuffer<i32>, [Vec<Value<'a>>; N])> {
        let mut parts = [const { Vec::new() }; N];
        let mut lengths = Vec::with_capacity(self.values.len());
        for value in self.values {
            match value {
                Value::Null => lengths.push(0),
                Value::Vector(vector) if vector.length % N == 0 => {
                    lengths.push(vector.length / N);
                    for index in 0..vector.length {
                        parts[index % N].push(vector.get(index).ok_or_else(damaged)?);
                    }
                }
                _ => return Err(self.misfit()),
            }
        }
        Ok((OffsetBuffer::from_lengths(lengths), parts))
    }

    fn misfit(&self) -> Error {
        let (name, kind) = (self.node.field.name(), self.node.field.data_type());
        Error::invalid(format!("a pending value of {name:?} does not fit {kind}"))
    }
}

fn flag(value: Value) -> Option<bool> {
    if let Value::Bool(flag) = value { Some(flag) } else { None }
}

fn integer<T: TryFrom<i64>>(value: Value) -> Option<T> {
    if let Value::Int(number) = value { number.try_into().ok() } else { None }
}

fn float(value: Value) -> Option<f64> {
    if let Value::Float(number) = value {
        Some(number)
    } else {
        Some(integer::<i64>(value)? as f64)
    }
}

fn bytes(value: Value<'_>) -> Option<&[u8]> {
    if let Value::Text(bytes) | Value::Blob(bytes) = value { Some(bytes) } else { None }
}

/// A scaled number at another scale, if that loses no digit. A plain integer counts `whole`s.
fn unscaled(value: Value, scale: i8, whole: i128) -> Option<i128> {
    let (stored_scale, number) = match value {
        Value::Int(number) => (0, number as i128 * whole),
        Value::Blob([scale, digits @ ..]) => {
            let mut word = [if *digits.last()? >= 0x80 { 0xff } else { 0 }; 16];
            word.get_mut(..digits.len())?.copy_from_slice(digits);
            (*scale as i8, i128::from_le_bytes(word))
        }
        _ => return None,
    };
    let factor = 10i128.checked_pow(scale.abs_diff(stored_scale).into())?;
    match scale >= stored_scale {
        true => number.checked_mul(factor),
        false => (number % factor == 0).then_some(number / factor),
    }
}
