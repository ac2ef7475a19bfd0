//! Columns as plain numbers: whatever is stored as an integer becomes 64 or 128 bits wide.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayAccessor, ArrayRef, BooleanArray, Int64Array, make_array};
use arrow_buffer::{ArrowNativeType, Buffer, NullBuffer, ScalarBuffer};
use arrow_schema::DataType;

use crate::{Error, Result};

/// The slots of nulls hold anything.
#[derive(Clone)]
pub enum Lanes {
    Narrow(ScalarBuffer<i64>),
    Wide(ScalarBuffer<i128>),
    Real(ScalarBuffer<f64>),
    /// Values that are no numbers.
    Other(ArrayRef),
}

impl Lanes {
    pub fn of(array: &ArrayRef) -> Self {
        use DataType::*;
        match (array.data_type(), array.data_type().primitive_width()) {
            (Boolean, _) => {
                Self::Narrow(array.as_boolean().values().iter().map(i64::from).collect())
            }
            (Float32, _) => Self::Real(widened::<f32, _>(array)),
            (Float64, _) => Self::Real(natives(array)),
            (Float16, _) => Self::Other(array.clone()),
            (UInt8, _) => Self::Narrow(widened::<u8, _>(array)),
            (UInt16, _) => Self::Narrow(widened::<u16, _>(array)),
            (UInt32, _) => Self::Narrow(widened::<u32, _>(array)),
            (UInt64, _) => Self::Wide(widened::<u64, _>(array)),
            (_, Some(1)) => Self::Narrow(widened::<i8, _>(array)),
            (_, Some(2)) => Self::Narrow(widened::<i16, _>(array)),
            (_, Some(4)) => Self::Narrow(widened::<i32, _>(array)),
            (_, Some(8)) => Self::Narrow(natives(array)),
            (_, Some(16)) => Self::Wide(natives(array)),
            _ => Self::Other(array.clone()),
        }
    }

    pub fn wide(&self) -> Result<ScalarBuffer<i128>> {
        match self {
            Self::Narrow(values) => Ok(values.iter().map(|&value| value as i128).collect()),
            Self::Wide(values) => Ok(values.clone()),
            _ => Err(mistyped()),
        }
    }
}

/// Call `visit` with each slot of an array of strings or binary values.
pub fn each_bytes<'a>(array: &'a ArrayRef, mut visit: impl FnMut(usize, &'a [u8])) -> Result<()> {
    fn over<'a, T: AsRef<[u8]> + ?Sized + 'a>(
        array: impl ArrayAccessor<Item = &'a T>,
        visit: &mut impl FnMut(usize, &'a [u8]),
    ) {
        (0..array.len()).for_each(|row| visit(row, array.value(row).as_ref()));
    }
    match array.data_type() {
        DataType::Utf8 => over(array.as_string::<i32>(), &mut visit),
        DataType::LargeUtf8 => over(array.as_string::<i64>(), &mut visit),
        DataType::Utf8View => over(array.as_string_view(), &mut visit),
        DataType::Binary => over(array.as_binary::<i32>(), &mut visit),
        DataType::LargeBinary => over(array.as_binary::<i64>(), &mut visit),
        DataType::BinaryView => over(array.as_binary_view(), &mut visit),
        DataType::FixedSizeBinary(_) => over(array.as_fixed_size_binary(), &mut visit),
        _ => return Err(mistyped()),
    }
    Ok(())
}

/// An integer that sorts as SQL sorts floats: -0.0 equals 0.0, and every NaN is last.
pub fn rank(value: f64) -> i64 {
    let bits = (value + 0.0).to_bits() as i64;
    if value.is_nan() { i64::MAX } else { bits ^ ((bits >> 63) & i64::MAX) }
}

/// Floats as their ranks: Arrow's own order tells the zeros apart, and puts some NaNs first.
pub fn sortable(column: ArrayRef) -> ArrayRef {
    match column.data_type().is_floating().then(|| Lanes::of(&column)) {
        Some(Lanes::Real(values)) => {
            let ranks = values.iter().copied().map(rank).collect();
            Arc::new(Int64Array::new(ranks, column.nulls().cloned()))
        }
        _ => column,
    }
}

/// An array of any type that is stored as integers, which these fit.
pub fn integers_as(
    values: Vec<i128>,
    valid: Option<NullBuffer>,
    kind: &DataType,
) -> Result<ArrayRef> {
    let length = values.len();
    let buffer: Buffer = match kind.primitive_width() {
        None if *kind == DataType::Boolean => {
            let bits = values.iter().map(|&value| value == 1).collect();
            return Ok(Arc::new(BooleanArray::new(bits, valid)));
        }
        Some(1) => values.iter().map(|&value| value as i8).collect::<Vec<_>>().into(),
        Some(2) => values.iter().map(|&value| value as i16).collect::<Vec<_>>().into(),
        Some(4) => values.iter().map(|&value| value as i32).collect::<Vec<_>>().into(),
        Some(8) => values.iter().map(|&value| value as i64).collect::<Vec<_>>().into(),
        Some(16) => values.into(),
        _ => return Err(mistyped()),
    };
    let data = arrow_array::new_empty_array(kind).to_data().into_builder();
    Ok(make_array(data.len(length).buffers(vec![buffer]).nulls(valid).build()?))
}

pub fn mistyped() -> Error {
    Error::invalid("a column's type does not suit what the request does with it")
}

pub fn natives<T: ArrowNativeType>(array: &ArrayRef) -> ScalarBuffer<T> {
    let data = array.to_data();
    ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), data.len())
}

fn widened<T: ArrowNativeType, U: ArrowNativeType + From<T>>(array: &ArrayRef) -> ScalarBuffer<U> {
    natives::<T>(array).iter().map(|&value| U::from(value)).collect()
}
