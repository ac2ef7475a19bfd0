//! Functions of one value that varies. Their other arguments are literals, which are read once.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, BooleanArray, Float64Array, Int64Array, StringArray};
use arrow_buffer::{BooleanBuffer, ScalarBuffer};
use arrow_schema::DataType;

use super::value::Value;
use crate::Result;
use crate::conform::promote;
use crate::lanes::{Lanes, each_bytes, mistyped};

/// Rows fail once the strings of one result pass this size, so that nested calls cannot grow
/// without end.
pub const MAX_TEXT_BYTES: usize = 32 << 20;

/// A function with its literals. It takes an array that is no dictionary array.
pub type Prepared = Box<dyn Fn(&ArrayRef) -> Result<Value> + Send>;

/// The literals of a call, each an array of one row, and the type of its result.
pub struct Parameters {
    pub literals: Vec<ArrayRef>,
    pub kind: DataType,
}

impl Parameters {
    pub fn bytes(&self, at: usize) -> Result<Vec<u8>> {
        let mut found = Vec::new();
        each_bytes(self.literals.get(at).ok_or_else(mistyped)?, |_, value| found = value.to_vec())?;
        Ok(found)
    }

    pub fn text(&self, at: usize) -> Result<String> {
        Ok(String::from_utf8(self.bytes(at)?)?)
    }

    pub fn integer(&self, at: usize) -> Result<i64> {
        Ok(integers(self.literals.get(at).ok_or_else(mistyped)?)?[0])
    }
}

/// A row has no result that every host would agree on.
pub struct Undecided;

/// What a function makes of one row: a value, a null, or a failure.
pub type Answer<T> = std::result::Result<Option<T>, Undecided>;

/// The values of any array that is stored as integers of up to 64 bits.
pub fn integers(array: &ArrayRef) -> Result<ScalarBuffer<i64>> {
    match Lanes::of(array) {
        Lanes::Narrow(values) => Ok(values),
        _ => Err(mistyped()),
    }
}

/// The strings of an array. The slots of nulls hold anything.
pub fn texts(array: &ArrayRef) -> Result<Vec<&str>> {
    let rows = 0..array.len();
    Ok(match array.data_type() {
        DataType::Utf8 => rows.map(|row| array.as_string::<i32>().value(row)).collect(),
        DataType::LargeUtf8 => rows.map(|row| array.as_string::<i64>().value(row)).collect(),
        DataType::Utf8View => rows.map(|row| array.as_string_view().value(row)).collect(),
        _ => return Err(mistyped()),
    })
}

/// A result of which arrays are made.
pub trait Collected: Sized {
    fn collect(rows: impl Iterator<Item = Option<Self>>) -> ArrayRef;

    fn text_bytes(&self) -> usize {
        0
    }
}

macro_rules! collected {
    ($($value:ty => $array:ty $(, $size:ident)?;)*) => {$(
        impl Collected for $value {
            fn collect(rows: impl Iterator<Item = Option<Self>>) -> ArrayRef {
                Arc::new(rows.collect::<Vec<_>>().into_iter().collect::<$array>())
            }
            $(fn text_bytes(&self) -> usize { self.$size() })?
        }
    )*};
}

collected! {
    bool => BooleanArray;
    i64 => Int64Array;
    f64 => Float64Array;
    &str => StringArray, len;
    String => StringArray, len;
    std::borrow::Cow<'_, str> => StringArray, len;
}

/// Ask for an answer for each of `values`, but for the rows in which `array` is null.
pub fn by_row<V: Copy, T: Collected>(
    array: &ArrayRef,
    values: &[V],
    mut answer: impl FnMut(V) -> Answer<T>,
) -> Value {
    let nulls = array.logical_nulls();
    let (mut failed, mut text_bytes) = (vec![false; values.len()], 0);
    let array = T::collect(values.iter().enumerate().map(|(row, &value)| {
        if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
            return None;
        }
        let found = if text_bytes > MAX_TEXT_BYTES { Err(Undecided) } else { answer(value) };
        failed[row] = found.is_err();
        found.unwrap_or(None).inspect(|value| text_bytes += value.text_bytes())
    }));
    Value { array, failed: failed.contains(&true).then(|| BooleanBuffer::from(failed)) }
}

/// A function from what is stored as an integer to the same, where `None` is a failure.
pub fn on_integers(
    kind: DataType,
    function: impl Fn(i64) -> Option<i64> + Send + 'static,
) -> Result<Prepared> {
    let storage = match kind.primitive_width() {
        Some(4) if kind.is_temporal() => DataType::Int32,
        Some(8) if kind.is_temporal() || kind == DataType::Int64 => DataType::Int64,
        _ => return Err(mistyped()),
    };
    let is_narrow = storage == DataType::Int32;
    Ok(Box::new(move |array| {
        let fits = |result: &i64| !is_narrow || i32::try_from(*result).is_ok();
        let answer = |value| function(value).filter(fits).map(Some).ok_or(Undecided);
        let mut value = by_row(array, &integers(array)?, answer);
        value.array = promote(&promote(&value.array, &storage)?, &kind)?;
        Ok(value)
    }))
}
