//! Arithmetic and casts among integers, decimals and floats.
//!
//! Arrow's own kernels fail for a whole array, and choose the precision of a decimal themselves.
//! These give null in just the rows that do not fit the type that the caller chose.

use std::sync::Arc;

use arrow_array::{Array, ArrayRef, Float64Array};
use arrow_buffer::{BooleanBuffer, NullBuffer};
use arrow_schema::DataType;

use super::functions::nulls_of_any;
use super::parameters::{Parameters, Prepared, by_row, integers};
use super::value::Value;
use crate::Result;
use crate::conform::promote;
use crate::lanes::{Lanes, integers_as, mistyped};

/// Up to here every integer is a double, so that a decimal becomes one with a single rounding.
const EXACT_IN_DOUBLE: i128 = 1 << 53;

pub fn add(arguments: &[ArrayRef], kind: &DataType) -> Result<ArrayRef> {
    binary(arguments, kind, i128::overflowing_add, |a, b| a + b)
}

pub fn subtract(arguments: &[ArrayRef], kind: &DataType) -> Result<ArrayRef> {
    binary(arguments, kind, i128::overflowing_sub, |a, b| a - b)
}

pub fn multiply(arguments: &[ArrayRef], kind: &DataType) -> Result<ArrayRef> {
    binary(arguments, kind, product, |a, b| a * b)
}

/// Only of floats.
pub fn divide(arguments: &[ArrayRef], kind: &DataType) -> Result<ArrayRef> {
    if !kind.is_floating() {
        return Err(mistyped());
    }
    binary(arguments, kind, |_, _| (0, true), |a, b| a / b)
}

/// Only of integers. It rounds towards zero.
pub fn quotient(arguments: &[ArrayRef], kind: &DataType) -> Result<ArrayRef> {
    binary(arguments, kind, |a, b| a.checked_div(b).map_or((0, true), |q| (q, false)), |a, b| a / b)
}

/// It has the sign of the dividend. Hosts differ on a divisor of -1, whose quotient may overflow.
pub fn remainder(arguments: &[ArrayRef], kind: &DataType) -> Result<ArrayRef> {
    binary(
        arguments,
        kind,
        |a, b| if b == 0 || b == -1 { (0, true) } else { (a % b, false) },
        |a, b| a % b,
    )
}

pub fn round(parameters: Parameters) -> Result<Prepared> {
    let rounded: fn(f64) -> f64 = match &*parameters.text(0)? {
        "down" => f64::floor,
        "up" => f64::ceil,
        "half_away" => f64::round,
        "half_even" => f64::round_ties_even,
        _ => return Err(mistyped()),
    };
    Ok(Box::new(move |array| {
        let Lanes::Real(values) = Lanes::of(array) else { return Err(mistyped()) };
        Ok(by_row(array, &values, |value| Ok(Some(rounded(value)))))
    }))
}

/// The literals are the value that the first bit stands for, and the bits.
pub fn in_bitmap(parameters: Parameters) -> Result<Prepared> {
    let (first, bits) = (parameters.integer(0)?, parameters.bytes(1)?);
    Ok(Box::new(move |array| {
        let values = integers(array)?;
        let is_set = |row: usize| {
            let at = values[row].abs_diff(first) as usize;
            values[row] >= first && bits.get(at / 8).is_some_and(|byte| byte >> (at % 8) & 1 == 1)
        };
        Ok(Value::boolean(BooleanBuffer::collect_bool(values.len(), is_set), array.logical_nulls()))
    }))
}

/// A whole float, or the integer that a boolean, a date or a time is stored as.
pub fn to_integer(arguments: &[ArrayRef], kind: &DataType) -> Result<ArrayRef> {
    let [array] = arguments else { return Err(mistyped()) };
    let nulls = array.logical_nulls();
    match Lanes::of(array) {
        Lanes::Real(values) => {
            fitting(values.iter().map(|&real| (real as i128, real.fract() != 0.0)), nulls, kind)
        }
        lanes => fitting(lanes.wide()?.iter().map(|&value| (value, false)), nulls, kind),
    }
}

pub fn cast(arguments: &[ArrayRef], kind: &DataType) -> Result<ArrayRef> {
    let [array] = arguments else { return Err(mistyped()) };
    let nulls = array.logical_nulls();
    let unit = |scale: i8| u32::try_from(scale).ok().and_then(|scale| 10i128.checked_pow(scale));
    match (array.data_type(), kind) {
        (from, DataType::Float64) if from.is_floating() || from.is_integer() => {
            promote(array, kind)
        }
        (&DataType::Decimal128(_, scale), DataType::Float64) => {
            let (values, unit) = (Lanes::of(array).wide()?, unit(scale).ok_or_else(mistyped)?);
            let is_exact = |row: usize| (-EXACT_IN_DOUBLE..=EXACT_IN_DOUBLE).contains(&values[row]);
            let exact = BooleanBuffer::collect_bool(values.len(), is_exact).into();
            let reals = values.iter().map(|&value| value as i64 as f64 / unit as f64).collect();
            Ok(Arc::new(Float64Array::new(reals, NullBuffer::union(nulls.as_ref(), Some(&exact)))))
        }
        (from, _) => {
            let factor = unit(scale_of(kind)? - scale_of(from)?).ok_or_else(mistyped)?;
            let values = Lanes::of(array).wide()?;
            fitting(values.iter().map(|&value| product(value, factor)), nulls, kind)
        }
    }
}

/// Decimals count as their unscaled integers: the caller has seen to their scales.
fn binary(
    arguments: &[ArrayRef],
    kind: &DataType,
    on_integers: impl Fn(i128, i128) -> (i128, bool) + Copy,
    on_reals: impl Fn(f64, f64) -> f64,
) -> Result<ArrayRef> {
    let [left, right] = arguments else { return Err(mistyped()) };
    let nulls = nulls_of_any(arguments);
    match (Lanes::of(left), Lanes::of(right)) {
        (Lanes::Real(left), Lanes::Real(right)) => {
            let reals = left.iter().zip(&right[..]).map(|(&a, &b)| on_reals(a, b)).collect();
            // A double has enough bits that rounding twice equals computing in single precision.
            promote(&(Arc::new(Float64Array::new(reals, nulls)) as ArrayRef), kind)
        }
        (left, right) => {
            let (left, right) = (left.wide()?, right.wide()?);
            fitting(left.iter().zip(&right[..]).map(|(&a, &b)| on_integers(a, b)), nulls, kind)
        }
    }
}

/// Most factors fit 64 bits, and their product then takes one instruction and cannot overflow.
#[inline]
fn product(a: i128, b: i128) -> (i128, bool) {
    match (i64::try_from(a), i64::try_from(b)) {
        (Ok(a), Ok(b)) => (a as i128 * b as i128, false),
        _ => a.overflowing_mul(b),
    }
}

/// Collect results, each with whether it wrapped. Those that do not fit `kind` become null.
fn fitting(
    results: impl Iterator<Item = (i128, bool)> + Clone,
    mut nulls: Option<NullBuffer>,
    kind: &DataType,
) -> Result<ArrayRef> {
    let (lowest, highest) = range_of(kind)?;
    let span = highest.abs_diff(lowest);
    let fits =
        |(value, wrapped): (i128, bool)| !wrapped & (value.wrapping_sub(lowest) as u128 <= span);
    let mut all_fit = true;
    let note = |result: (i128, bool)| {
        all_fit &= fits(result);
        result.0
    };
    let values = results.clone().map(note).collect();
    if !all_fit {
        nulls = NullBuffer::union(nulls.as_ref(), Some(&results.map(fits).collect()));
    }
    integers_as(values, nulls, kind)
}

fn range_of(kind: &DataType) -> Result<(i128, i128)> {
    let bits = 8 * kind.primitive_width().unwrap_or(0);
    match *kind {
        DataType::Decimal128(digits @ ..=38, _) => {
            let highest = 10i128.pow(digits.into()) - 1;
            Ok((-highest, highest))
        }
        _ if kind.is_signed_integer() => Ok((-1 << (bits - 1), (1 << (bits - 1)) - 1)),
        _ if kind.is_unsigned_integer() => Ok((0, (1 << bits) - 1)),
        _ => Err(mistyped()),
    }
}

fn scale_of(kind: &DataType) -> Result<i8> {
    match *kind {
        DataType::Decimal128(_, scale) => Ok(scale),
        _ if kind.is_integer() => Ok(0),
        _ => Err(mistyped()),
    }
}
