//! Arrow rows to FlexBuffers.

use std::ops::Range;

use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal128Type, Float32Type, Float64Type};
use arrow_array::{Array, ArrayRef, RecordBatch};
use arrow_buffer::ArrowNativeType;
use arrow_schema::DataType;
use flexbuffers::{Blob, Builder};
use offload_kernel::{Error, Result};
use offload_rows::flex::{self, Place};

use crate::fields::{Layout, Node, scale_of};

/// Puts the value at an index of one array. Types are dispatched once, when it is made.
type Put<'a> = Box<dyn Fn(usize, Place) + 'a>;

pub struct RowEncoder<'a> {
    columns: Vec<(&'a str, Put<'a>)>,
    builder: Builder,
}

impl<'a> RowEncoder<'a> {
    /// The batch's columns match the layout's by name, and what they nest by position.
    pub fn new(layout: &'a Layout, batch: &'a RecordBatch) -> Result<Self> {
        let nodes = batch.schema_ref().fields.iter().map(|field| layout.column(field.name()));
        let columns = labelled(nodes.collect::<Result<Vec<_>>>()?, batch.columns())?;
        Ok(Self { columns, builder: flex::builder() })
    }

    pub fn encode(&mut self, row: usize) -> &[u8] {
        let mut map = self.builder.start_map();
        for (label, put) in &self.columns {
            put(row, Place::Field(&mut map, label));
        }
        map.end_map();
        self.builder.view()
    }
}

fn labelled<'a>(
    nodes: impl IntoIterator<Item = &'a Node>,
    arrays: &'a [ArrayRef],
) -> Result<Vec<(&'a str, Put<'a>)>> {
    let pairs = nodes.into_iter().zip(arrays);
    pairs.map(|(node, array)| Ok((node.label.as_str(), nullable(node, array)?))).collect()
}

fn nullable<'a>(node: &'a Node, array: &'a ArrayRef) -> Result<Put<'a>> {
    let put = present(node, array)?;
    let Some(nulls) = array.logical_nulls() else { return Ok(put) };
    Ok(Box::new(
        move |at, mut place| if nulls.is_null(at) { place.push(()) } else { put(at, place) },
    ))
}

fn present<'a>(node: &'a Node, array: &'a ArrayRef) -> Result<Put<'a>> {
    fn each<'a, T: flexbuffers::Pushable>(value: impl Fn(usize) -> T + 'a) -> Put<'a> {
        Box::new(move |at, mut place| place.push(value(at)))
    }
    Ok(match (array.data_type(), &node.children[..]) {
        (DataType::Null, _) => each(|_| ()),
        (DataType::Boolean, _) => each(|at| array.as_boolean().value(at)),
        (DataType::Float32, _) => each(|at| array.as_primitive::<Float32Type>().value(at) as f64),
        (DataType::Float64, _) => each(|at| array.as_primitive::<Float64Type>().value(at)),
        (DataType::Utf8, _) => each(|at| array.as_string::<i32>().value(at)),
        (DataType::LargeUtf8, _) => each(|at| array.as_string::<i64>().value(at)),
        (DataType::Decimal128(_, scale), _) => {
            scaled(*scale, |at| array.as_primitive::<Decimal128Type>().value(at))
        }
        (DataType::Timestamp(unit, _) | DataType::Time64(unit), _) => {
            let ticks = integers(array)?;
            scaled(scale_of(unit), move |at| ticks(at).into())
        }
        (kind, _) if kind.is_signed_integer() || *kind == DataType::Date32 => {
            each(integers(array)?)
        }
        (DataType::Struct(_), children) => {
            let fields = labelled(children, array.as_struct().columns())?;
            Box::new(move |at, mut place| {
                let mut map = place.start_map();
                fields.iter().for_each(|(label, put)| put(at, Place::Field(&mut map, label)));
            })
        }
        (DataType::List(_), [element]) => {
            let list = array.as_list::<i32>();
            repeated(list.value_offsets(), vec![nullable(element, list.values())?])
        }
        (DataType::LargeList(_), [element]) => {
            let list = array.as_list::<i64>();
            repeated(list.value_offsets(), vec![nullable(element, list.values())?])
        }
        (DataType::Map(..), [key, value]) => {
            let map = array.as_map();
            let parts = vec![nullable(key, map.keys())?, nullable(value, map.values())?];
            repeated(map.value_offsets(), parts)
        }
        _ => {
            let bytes = byte_strings(array)?;
            each(move |at| Blob(bytes(at)))
        }
    })
}

fn scaled<'a>(scale: i8, unscaled: impl Fn(usize) -> i128 + 'a) -> Put<'a> {
    Box::new(move |at, mut place| {
        let value = unscaled(at);
        let sign_bits = if value < 0 { value.leading_ones() } else { value.leading_zeros() };
        let mut bytes = [scale as u8; 17];
        bytes[1..].copy_from_slice(&value.to_le_bytes());
        place.push(Blob(&bytes[..17 - (sign_bits as usize - 1) / 8]));
    })
}

fn repeated<'a, O: ArrowNativeType>(offsets: &'a [O], parts: Vec<Put<'a>>) -> Put<'a> {
    Box::new(move |at, mut place| {
        let mut vector = place.start_vector();
        let elements: Range<usize> = offsets[at].as_usize()..offsets[at + 1].as_usize();
        for element in elements {
            parts.iter().for_each(|put| put(element, Place::Element(&mut vector)));
        }
    })
}

/// The values of any array of signed integers of up to 64 bits, whatever they stand for.
pub fn integers(array: &ArrayRef) -> Result<Box<dyn Fn(usize) -> i64>> {
    fn widened<T: ArrowNativeType + Into<i64>>(array: &ArrayRef) -> Box<dyn Fn(usize) -> i64> {
        let data = array.to_data();
        Box::new(move |at| data.buffer::<T>(0)[at].into())
    }
    Ok(match array.data_type().primitive_width() {
        Some(1) => widened::<i8>(array),
        Some(2) => widened::<i16>(array),
        Some(4) => widened::<i32>(array),
        Some(8) => widened::<i64>(array),
        _ => return Err(unsupported(array)),
    })
}

pub fn byte_strings<'a>(array: &'a ArrayRef) -> Result<Box<dyn Fn(usize) -> &'a [u8] + 'a>> {
    Ok(match array.data_type() {
        DataType::Utf8 => Box::new(|at| array.as_string::<i32>().value(at).as_bytes()),
        DataType::LargeUtf8 => Box::new(|at| array.as_string::<i64>().value(at).as_bytes()),
        DataType::Binary => Box::new(|at| array.as_binary::<i32>().value(at)),
        DataType::LargeBinary => Box::new(|at| array.as_binary::<i64>().value(at)),
        DataType::FixedSizeBinary(_) => Box::new(|at| array.as_fixed_size_binary().value(at)),
        _ => return Err(unsupported(array)),
    })
}

fn unsupported(array: &ArrayRef) -> Error {
    Error::invalid(format!("row objects cannot hold {}", array.data_type()))
}
