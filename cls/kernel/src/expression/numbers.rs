//! Tests of fixed-width values. Literals have the column's type, but are doubles for any float.

use std::hash::Hash;

use ahash::AHashSet;
use arrow_array::{Array, ArrayRef};
use arrow_buffer::{ArrowNativeType, BooleanBuffer, Buffer, i256};
use arrow_schema::DataType;
use offload_protocol::ExpressionKind;

use super::test::{ValueTest, unfit};
use crate::Result;
use crate::conform::promote;
use crate::lanes::natives;

/// Up to this many values, comparing with each beats hashing.
const SHORT_LIST: usize = 8;

pub fn compile(kind: ExpressionKind, literals: &ArrayRef) -> Result<ValueTest> {
    match (literals.data_type(), literals.data_type().primitive_width()) {
        (DataType::Float64, _) => floats(kind, literals),
        (DataType::Boolean, _) => integers::<i8>(kind, &promote(literals, &DataType::Int8)?),
        (DataType::UInt8, _) => integers::<u8>(kind, literals),
        (DataType::UInt16, _) => integers::<u16>(kind, literals),
        (DataType::UInt32, _) => integers::<u32>(kind, literals),
        (DataType::UInt64, _) => integers::<u64>(kind, literals),
        (_, Some(1)) => integers::<i8>(kind, literals),
        (_, Some(2)) => integers::<i16>(kind, literals),
        (_, Some(4)) => integers::<i32>(kind, literals),
        (_, Some(8)) => integers::<i64>(kind, literals),
        (_, Some(16)) => integers::<i128>(kind, literals),
        (_, Some(32)) => integers::<i256>(kind, literals),
        (other, _) => Err(unfit(kind, other)),
    }
}

fn integers<T: ArrowNativeType + Eq + Hash>(
    kind: ExpressionKind,
    literals: &ArrayRef,
) -> Result<ValueTest> {
    if kind == ExpressionKind::In && literals.len() > SHORT_LIST {
        let set: AHashSet<T> = natives(literals).iter().copied().collect();
        return Ok(each(literals, move |value: T| set.contains(&value)));
    }
    ordered::<T>(kind, literals)
}

fn floats(kind: ExpressionKind, literals: &ArrayRef) -> Result<ValueTest> {
    // Adding zero turns -0.0 into 0.0, which IEEE 754 holds equal.
    let key = |value: f64| (value + 0.0).to_bits();
    match kind {
        ExpressionKind::IsNan => Ok(each(literals, f64::is_nan)),
        ExpressionKind::HasSignBit => Ok(each(literals, f64::is_sign_negative)),
        ExpressionKind::In if literals.len() > SHORT_LIST => {
            let set: AHashSet<u64> = natives(literals).iter().copied().map(key).collect();
            Ok(each(literals, move |value| set.contains(&key(value))))
        }
        _ => ordered::<f64>(kind, literals),
    }
}

fn ordered<T: ArrowNativeType>(kind: ExpressionKind, literals: &ArrayRef) -> Result<ValueTest> {
    let list = natives::<T>(literals);
    Ok(match (kind, &list[..]) {
        (ExpressionKind::Less, &[limit]) => each(literals, move |value: T| value < limit),
        (ExpressionKind::LessOrEqual, &[limit]) => each(literals, move |value: T| value <= limit),
        (ExpressionKind::Greater, &[limit]) => each(literals, move |value: T| value > limit),
        (ExpressionKind::GreaterOrEqual, &[limit]) => {
            each(literals, move |value: T| value >= limit)
        }
        (ExpressionKind::In, &[only]) => each(literals, move |value: T| value == only),
        (ExpressionKind::In, _) => each(literals, move |value: T| {
            list.iter().fold(false, |any, &one| any | (one == value))
        }),
        _ => return Err(unfit(kind, literals.data_type())),
    })
}

fn each<T: ArrowNativeType>(
    literals: &ArrayRef,
    test: impl Fn(T) -> bool + Send + 'static,
) -> ValueTest {
    let kind = literals.data_type().clone();
    Box::new(move |array| {
        let values = natives::<T>(&promote(array, &kind)?);
        // Whole words of 64 answers are what the compiler turns into vector instructions.
        let word = |values: &[T]| {
            (0..values.len()).fold(0, |word, bit| word | (test(values[bit]) as u64) << bit)
        };
        let (whole, rest) = values.as_chunks::<64>();
        let words: Vec<u64> = whole.iter().map(|values| word(values)).chain([word(rest)]).collect();
        Ok(BooleanBuffer::new(Buffer::from_vec(words), 0, values.len()))
    })
}
