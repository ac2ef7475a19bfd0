//! Computes the operands of aggregates. A decimal is an integer here: the client has aligned the
//! scales, and each step says which results its SQL type can hold.

use arrow_array::ArrayRef;
use arrow_buffer::{ArrowNativeType, NullBuffer, ScalarBuffer};
use offload_protocol::{Domain, Step, StepKind, Wide};

use super::lanes::{Lanes, mistyped};
use crate::{Error, Result};

pub struct Operand {
    pub lanes: Lanes,
    pub nulls: Option<NullBuffer>,
}

/// The result of each step over one batch.
pub fn evaluate(steps: &[Step], columns: &[ArrayRef], rows: usize) -> Result<Vec<Operand>> {
    let mut results: Vec<Operand> = Vec::with_capacity(steps.len());
    for step in steps {
        let result = match step.kind {
            StepKind::Column => {
                let array = columns.get(step.left as usize).ok_or_else(mistyped)?;
                let (lanes, nulls) = (Lanes::of(array), array.logical_nulls());
                let lanes = match (step.domain, lanes) {
                    (Domain::Integer, lanes @ Lanes::Wide(_)) => convert(step, &lanes, &nulls)?,
                    (_, lanes) => lanes,
                };
                Operand { lanes, nulls: nulls.filter(|nulls| nulls.null_count() > 0) }
            }
            StepKind::Constant => Operand { lanes: constant(step, rows), nulls: None },
            kind => {
                let earlier = |index: u32| results.get(index as usize).ok_or_else(mistyped);
                let (left, right) = (earlier(step.left)?, earlier(step.right)?);
                let nulls = NullBuffer::union(left.nulls.as_ref(), right.nulls.as_ref());
                let lanes = match (kind, step.domain) {
                    (StepKind::Convert, _) => convert(step, &left.lanes, &nulls)?,
                    (_, Domain::Integer) => integers(step, &left.lanes, &right.lanes, &nulls)?,
                    _ => reals(step, &left.lanes, &right.lanes)?,
                };
                Operand { lanes, nulls }
            }
        };
        results.push(result);
    }
    Ok(results)
}

fn range(step: &Step) -> (i128, i128) {
    let join = |halves: Wide| (halves.high as i128) << 64 | halves.low as i128;
    (join(step.lowest), join(step.highest))
}

fn narrow_range(step: &Step) -> Option<(i64, i64)> {
    let (lowest, highest) = range(step);
    lowest.try_into().ok().zip(highest.try_into().ok())
}

fn constant(step: &Step, rows: usize) -> Lanes {
    match (step.domain, narrow_range(step)) {
        (Domain::Integer, Some((value, _))) => Lanes::Narrow(vec![value; rows].into()),
        (Domain::Integer, None) => Lanes::Wide(vec![range(step).0; rows].into()),
        _ => Lanes::Real(vec![step.real; rows].into()),
    }
}

fn convert(step: &Step, lanes: &Lanes, nulls: &Option<NullBuffer>) -> Result<Lanes> {
    Ok(match (step.domain, lanes, narrow_range(step)) {
        (Domain::Double, Lanes::Real(_), _) => lanes.clone(),
        (Domain::Double, Lanes::Narrow(values), _) => {
            Lanes::Real(values.iter().map(|&value| value as f64).collect())
        }
        (Domain::Integer, Lanes::Narrow(values), Some(range)) => {
            Lanes::Narrow(checked(values.iter().map(|&value| (value, false)), range, nulls)?)
        }
        (Domain::Integer, Lanes::Wide(values), Some(range)) => {
            let cut = values.iter().map(|&value| (value as i64, value as i64 as i128 != value));
            Lanes::Narrow(checked(cut, range, nulls)?)
        }
        (Domain::Integer, _, None) => {
            let values = lanes.wide()?;
            Lanes::Wide(checked(values.iter().map(|&value| (value, false)), range(step), nulls)?)
        }
        _ => return Err(mistyped()),
    })
}

fn integers(step: &Step, left: &Lanes, right: &Lanes, nulls: &Option<NullBuffer>) -> Result<Lanes> {
    macro_rules! apply {
        ($left:expr, $right:expr, $range:expr) => {{
            let pairs = $left.iter().zip($right.iter());
            match step.kind {
                StepKind::Add => checked(pairs.map(|(a, &b)| a.overflowing_add(b)), $range, nulls),
                StepKind::Subtract => {
                    checked(pairs.map(|(a, &b)| a.overflowing_sub(b)), $range, nulls)
                }
                StepKind::Multiply => {
                    checked(pairs.map(|(a, &b)| a.overflowing_mul(b)), $range, nulls)
                }
                _ => Err(mistyped()),
            }?
        }};
    }
    if let (Lanes::Narrow(left), Lanes::Narrow(right), Some(range)) =
        (left, right, narrow_range(step))
    {
        return Ok(Lanes::Narrow(apply!(left, right, range)));
    }
    let (left, right) = (left.wide()?, right.wide()?);
    let lanes = Lanes::Wide(apply!(left, right, range(step)));
    if narrow_range(step).is_some() { convert(step, &lanes, nulls) } else { Ok(lanes) }
}

/// Collect results, each with whether it wrapped. Nulls are looked at only if a slot is bad.
fn checked<T: ArrowNativeType>(
    results: impl Iterator<Item = (T, bool)> + Clone,
    (lowest, highest): (T, T),
    nulls: &Option<NullBuffer>,
) -> Result<ScalarBuffer<T>> {
    let is_bad = move |(value, wrapped): (T, bool)| wrapped | (value < lowest) | (value > highest);
    let mut any_bad = false;
    let note = |result: (T, bool)| {
        any_bad |= is_bad(result);
        result.0
    };
    let values: Vec<T> = results.clone().map(note).collect();
    let is_valid = |row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row));
    if any_bad && results.enumerate().any(|(row, result)| is_bad(result) && is_valid(row)) {
        return Err(Error::Overflow);
    }
    Ok(values.into())
}

fn reals(step: &Step, left: &Lanes, right: &Lanes) -> Result<Lanes> {
    let (Lanes::Real(left), Lanes::Real(right)) = (left, right) else { return Err(mistyped()) };
    let pairs = left.iter().zip(right.iter());
    let mut values: Vec<f64> = match step.kind {
        StepKind::Add => pairs.map(|(a, b)| a + b).collect(),
        StepKind::Subtract => pairs.map(|(a, b)| a - b).collect(),
        StepKind::Multiply => pairs.map(|(a, b)| a * b).collect(),
        _ => pairs.map(|(a, b)| a / b).collect(),
    };
    if step.domain == Domain::Float {
        // A double has enough bits that rounding twice equals computing in single precision.
        values.iter_mut().for_each(|value| *value = *value as f32 as f64);
    }
    Ok(Lanes::Real(values.into()))
}
