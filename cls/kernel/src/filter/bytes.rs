//! Tests of strings and binary values, in the order of their bytes. Literals are large binary.

use ahash::AHashSet;
use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayAccessor, ArrayRef};
use arrow_buffer::BooleanBuffer;
use arrow_schema::DataType;
use offload_protocol::FilterKind;

use super::{ValueTest, unfit};
use crate::Result;

pub fn compile(kind: FilterKind, literals: &ArrayRef) -> Result<ValueTest> {
    let mut list: Vec<Box<[u8]>> =
        literals.as_binary::<i64>().iter().flatten().map(Box::from).collect();
    if kind == FilterKind::In && list.len() != 1 {
        let set: AHashSet<_> = list.into_iter().collect();
        return Ok(each(kind, move |value| set.contains(value)));
    }
    let only = list.pop().ok_or_else(|| unfit(kind, literals.data_type()))?;
    Ok(match kind {
        FilterKind::In => each(kind, move |value| *value == *only),
        FilterKind::Less => each(kind, move |value| *value < *only),
        FilterKind::LessOrEqual => each(kind, move |value| *value <= *only),
        FilterKind::Greater => each(kind, move |value| *value > *only),
        FilterKind::GreaterOrEqual => each(kind, move |value| *value >= *only),
        FilterKind::StartsWith => each(kind, move |value| value.starts_with(&only)),
        _ => return Err(unfit(kind, literals.data_type())),
    })
}

fn each(kind: FilterKind, test: impl Fn(&[u8]) -> bool + 'static) -> ValueTest {
    Box::new(move |array| {
        Ok(match array.data_type() {
            DataType::Utf8 => over(array.as_string::<i32>(), &test),
            DataType::LargeUtf8 => over(array.as_string::<i64>(), &test),
            DataType::Utf8View => over(array.as_string_view(), &test),
            DataType::Binary => over(array.as_binary::<i32>(), &test),
            DataType::LargeBinary => over(array.as_binary::<i64>(), &test),
            DataType::BinaryView => over(array.as_binary_view(), &test),
            DataType::FixedSizeBinary(_) => over(array.as_fixed_size_binary(), &test),
            other => return Err(unfit(kind, other)),
        })
    })
}

fn over<A: ArrayAccessor<Item: AsRef<[u8]>>>(
    array: A,
    test: &impl Fn(&[u8]) -> bool,
) -> BooleanBuffer {
    BooleanBuffer::collect_bool(array.len(), |row| test(array.value(row).as_ref()))
}
