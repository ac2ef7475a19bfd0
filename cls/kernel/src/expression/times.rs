//! The few operations of which the client builds all functions of dates and times. It also sends
//! a time zone's offsets, so that no storage host needs a database of zones.

use std::fmt::Write;

use arrow_array::temporal_conversions::timestamp_s_to_datetime;

use super::parameters::{Parameters, Prepared, Undecided, by_row, integers, on_integers};
use crate::Result;
use crate::lanes::mistyped;

/// The Gregorian calendar repeats after 400 years.
const DAYS_PER_ERA: i64 = 146_097;
/// From 1 March of the year 0 to 1970. Years that start in March end with the leap day.
const DAYS_TO_EPOCH: i64 = 719_468;
const MONTHS_TO_EPOCH: i64 = 1970 * 12 - 2;

pub fn shift(parameters: Parameters) -> Result<Prepared> {
    let numbers = |at| {
        let bytes = parameters.bytes(at)?;
        Result::Ok(bytes.as_chunks().0.iter().map(|&word| i64::from_le_bytes(word)).collect())
    };
    let (edges, offsets): (Vec<i64>, Vec<i64>) = (numbers(0)?, numbers(1)?);
    if edges.len() != offsets.len() + 1 {
        return Err(mistyped());
    }
    on_integers(parameters.kind, move |value| {
        let stretch = edges.partition_point(|&edge| edge <= value).checked_sub(1)?;
        value.checked_add(*offsets.get(stretch)?)
    })
}

pub fn floor_divide(parameters: Parameters) -> Result<Prepared> {
    let divisor = positive(&parameters)?;
    on_integers(parameters.kind, move |value| Some(value.div_euclid(divisor)))
}

pub fn round_divide(parameters: Parameters) -> Result<Prepared> {
    let divisor = positive(&parameters)?;
    on_integers(parameters.kind, move |value| {
        Some(value.checked_add(divisor / 2 * value.signum())? / divisor)
    })
}

pub fn modulo(parameters: Parameters) -> Result<Prepared> {
    let divisor = positive(&parameters)?;
    on_integers(parameters.kind, move |value| Some(value.rem_euclid(divisor)))
}

pub fn month_of_day(parameters: Parameters) -> Result<Prepared> {
    on_integers(parameters.kind, |day| {
        let day = i32::try_from(day).ok()? as i64 + DAYS_TO_EPOCH;
        // The average length of a month leads to the right one or to a neighbour.
        let guess = (day * 4800).div_euclid(DAYS_PER_ERA);
        let month = (guess - 1..=guess + 1).rfind(|&month| first_day(month) <= day)?;
        Some(month - MONTHS_TO_EPOCH)
    })
}

pub fn first_day_of_month(parameters: Parameters) -> Result<Prepared> {
    on_integers(parameters.kind, |month| {
        Some(first_day(i32::try_from(month).ok()? as i64 + MONTHS_TO_EPOCH) - DAYS_TO_EPOCH)
    })
}

pub fn format_time(parameters: Parameters) -> Result<Prepared> {
    let format = parameters.text(0)?;
    Ok(Box::new(move |array| {
        // Neighbouring rows mostly have the same time, once it is truncated.
        let (mut last, mut text) = (None, String::new());
        Ok(by_row(array, &integers(array)?, |second| {
            if last != Some(second) {
                let time = timestamp_s_to_datetime(second).ok_or(Undecided)?;
                (last, text) = (None, String::new());
                write!(text, "{}", time.format(&format)).map_err(|_| Undecided)?;
                last = Some(second);
            }
            Ok(Some(text.clone()))
        }))
    }))
}

/// Both count from 1 March of the year 0.
fn first_day(month: i64) -> i64 {
    let (year, month) = (month.div_euclid(12), month.rem_euclid(12));
    let leap_days = year.div_euclid(4) - year.div_euclid(100) + year.div_euclid(400);
    365 * year + leap_days + (153 * month + 2) / 5
}

fn positive(parameters: &Parameters) -> Result<i64> {
    Some(parameters.integer(0)?).filter(|&divisor| divisor > 0).ok_or_else(mistyped)
}
