//! Tests of strings and binary values, in the order of their bytes. Literals are large binary.

use ahash::AHashSet;
use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayAccessor, ArrayRef};
use arrow_buffer::BooleanBuffer;
use arrow_schema::DataType;
use offload_protocol::ExpressionKind;

use super::test::{ValueTest, unfit};
use crate::Result;

pub fn compile(kind: ExpressionKind, literals: &ArrayRef) -> Result<ValueTest> {
    let mut list: Vec<Box<[u8]>> =
        literals.as_binary::<i64>().iter().flatten().map(Box::from).collect();
    if kind == ExpressionKind::In && list.len() != 1 {
        let set: AHashSet<_> = list.into_iter().collect();
        return Ok(each(kind, move |value| set.contains(value)));
    }
    let only = list.pop().ok_or_else(|| unfit(kind, literals.data_type()))?;
    Ok(match kind {
        ExpressionKind::In => each(kind, move |value| *value == *only),
        ExpressionKind::Less => each(kind, move |value| *value < *only),
        ExpressionKind::LessOrEqual => each(kind, move |value| *value <= *only),
        ExpressionKind::Greater => each(kind, move |value| *value > *only),
        ExpressionKind::GreaterOrEqual => each(kind, move |value| *value >= *only),
        ExpressionKind::StartsWith => each(kind, move |value| value.starts_with(&only)),
        _ => return Err(unfit(kind, literals.data_type())),
    })
}

fn each(kind: ExpressionKind, test: impl Fn(&[u8]) -> bool + Send + 'static) -> ValueTest {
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
