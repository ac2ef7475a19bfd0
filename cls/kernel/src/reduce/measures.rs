//! The running value of one aggregate in each group.

use std::sync::Arc;

use arrow_array::{Array, ArrayRef, Float64Array, Int64Array, LargeBinaryArray};
use arrow_buffer::NullBuffer;
use arrow_schema::{DECIMAL128_MAX_PRECISION, DataType};
use offload_protocol::AggregateFunction as Function;

use crate::conform::{promote, without_codes};
use crate::lanes::{Lanes, each_bytes, integers_as, mistyped, rank};
use crate::{Error, Result};

/// Only the vector that suits the argument is used.
pub struct Accumulator {
    pub function: Function,
    nulls: Vec<i64>,
    integers: Vec<i128>,
    reals: Vec<f64>,
    strings: Vec<Option<Vec<u8>>>,
    pub string_bytes: usize,
}

/// The group of each row of a batch, and how many groups there are so far.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub groups: &'a [u32],
    pub group_count: usize,
}

impl Accumulator {
    pub fn new(function: Function) -> Self {
        let (nulls, integers, reals, strings) = Default::default();
        Self { function, nulls, integers, reals, strings, string_bytes: 0 }
    }

    pub fn add(&mut self, argument: &ArrayRef, rows: Rows) -> Result<()> {
        let nulls = &argument.logical_nulls().filter(|nulls| nulls.null_count() > 0);
        self.nulls.resize(rows.group_count, 0);
        if let Some(nulls) = nulls {
            (!nulls.inner())
                .set_indices()
                .for_each(|row| self.nulls[rows.groups[row] as usize] += 1);
        }
        if self.function == Function::Count {
            return Ok(());
        }
        let (integers, reals) = (&mut self.integers, &mut self.reals);
        match (self.function, &Lanes::of(&without_codes(argument.clone())?)) {
            (Function::Rows | Function::Count, _) => {}
            // It would take 2^64 rows to overflow.
            (Function::Sum, Lanes::Narrow(values)) => {
                rows.fold(values, nulls, integers, 0, |sum, value| sum + value as i128)
            }
            (Function::Sum, Lanes::Wide(values)) => {
                let mut wrapped = false;
                rows.fold(values, nulls, integers, 0, |sum, value| {
                    wrapped |= sum.overflowing_add(value).1;
                    sum.wrapping_add(value)
                });
                if wrapped {
                    return Err(Error::Overflow);
                }
            }
            (Function::Sum, Lanes::Real(values)) => {
                rows.fold(values, nulls, reals, 0.0, |sum, value| sum + value)
            }
            (Function::Sum, Lanes::Other(_)) => return Err(mistyped()),
            (Function::Min, Lanes::Real(values)) => {
                let least = |least, value| if rank(value) < rank(least) { value } else { least };
                rows.fold(values, nulls, reals, f64::NAN, least)
            }
            (Function::Max, Lanes::Real(values)) => {
                let most = |most, value| if rank(value) > rank(most) { value } else { most };
                rows.fold(values, nulls, reals, f64::NEG_INFINITY, most)
            }
            (_, Lanes::Other(array)) => self.add_strings(array, nulls, rows)?,
            (Function::Min, lanes) => {
                rows.fold(&lanes.wide()?, nulls, integers, i128::MAX, i128::min)
            }
            (Function::Max, lanes) => {
                rows.fold(&lanes.wide()?, nulls, integers, i128::MIN, i128::max)
            }
        }
        Ok(())
    }

    fn add_strings(
        &mut self,
        array: &ArrayRef,
        nulls: &Option<NullBuffer>,
        rows: Rows,
    ) -> Result<()> {
        self.strings.resize(rows.group_count, None);
        let wants_least = self.function == Function::Min;
        each_bytes(array, |row, value| {
            let best = &mut self.strings[rows.groups[row] as usize];
            let beats = |best: &[u8]| if wants_least { value < best } else { value > best };
            if nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row))
                && best.as_deref().is_none_or(beats)
            {
                self.string_bytes += value.len();
                self.string_bytes -= best.replace(value.to_vec()).map_or(0, |old| old.len());
            }
        })
    }

    /// The value of each group, given how many rows each has.
    pub fn finish(self, sizes: &[i64], kind: &DataType) -> Result<ArrayRef> {
        if self.function == Function::Rows {
            return Ok(Arc::new(Int64Array::from(sizes.to_vec())));
        }
        let counts = sizes.iter().zip(&self.nulls).map(|(size, nulls)| size - nulls);
        if self.function == Function::Count {
            return Ok(Arc::new(Int64Array::from_iter_values(counts)));
        }
        let valid = Some(counts.map(|count| count > 0).collect::<NullBuffer>());
        if !self.strings.is_empty() {
            let array: ArrayRef = Arc::new(LargeBinaryArray::from_iter(self.strings));
            return promote(&array, kind);
        }
        if !self.reals.is_empty() {
            return promote(
                &(Arc::new(Float64Array::new(self.reals.into(), valid)) as ArrayRef),
                kind,
            );
        }
        let too_large =
            |sum: &i128| sum.unsigned_abs() >= 10u128.pow(DECIMAL128_MAX_PRECISION.into());
        if self.function == Function::Sum && self.integers.iter().any(too_large) {
            return Err(Error::Overflow);
        }
        integers_as(self.integers, valid, kind)
    }
}

impl Rows<'_> {
    /// Fold each value that is not null into the state of its group.
    fn fold<T: Copy, S: Copy>(
        self,
        values: &[T],
        nulls: &Option<NullBuffer>,
        states: &mut Vec<S>,
        initial: S,
        mut step: impl FnMut(S, T) -> S,
    ) {
        states.resize(self.group_count, initial);
        match (nulls, &mut states[..]) {
            (None, [only]) => *only = values.iter().fold(*only, |state, &value| step(state, value)),
            (None, states) => self.groups.iter().zip(values).for_each(|(&group, &value)| {
                states[group as usize] = step(states[group as usize], value);
            }),
            (Some(nulls), states) => nulls.valid_indices().for_each(|row| {
                let state = &mut states[self.groups[row] as usize];
                *state = step(*state, values[row]);
            }),
        }
    }
}
