//! Spark's legacy calendar, which is Julian before 15 October 1582. Spark 2 stored dates and
//! timestamps in it, and later versions do on request. Reading keeps the day and the time that were
//! written, so the number that stands for them changes.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Date32Type, Int64Type};
use arrow_array::{Array, ArrayRef};
use arrow_schema::{DataType, TimeUnit};
use parquet::basic::{ConvertedType, Type};
use parquet::file::statistics::Statistics;

use crate::conform::promote;
use crate::footer::Footer;
use crate::{Error, Result};

const DAY_SECONDS: i64 = 86_400;
/// 1582-10-15.
const FIRST_GREGORIAN_DAY: i64 = -141_427;
/// 1900-01-01. Before it, Java's old and new classes also disagree on the offsets of time zones.
const FIRST_MODERN_SECOND: i64 = -2_208_988_800;
/// 1 March of the year 0 in the Julian calendar. Years that start in March end with the leap day.
const JULIAN_EPOCH_DAY: i64 = -719_470;

impl Footer {
    /// The value of a footer entry. An entry without one counts as empty.
    pub fn entry(&self, key: &str) -> Option<&str> {
        let entries = self.metadata.file_metadata().key_value_metadata()?;
        let found = entries.iter().find(|entry| entry.key == key)?;
        Some(found.value.as_deref().unwrap_or(""))
    }

    /// For each leaf, whether the footer says that it is in the legacy calendar.
    pub(crate) fn marked_legacy(&self) -> Vec<bool> {
        // Spark compares versions as text, and ignores the markers of a file without a version.
        let version = self.entry("org.apache.spark.version");
        let is_legacy = |first_modern: &str, marker: &str| {
            version.is_some_and(|version| version < first_modern || self.entry(marker).is_some())
        };
        let annotated = is_legacy("3.0.0", "org.apache.spark.legacyDateTime");
        let int96 = is_legacy("3.1.0", "org.apache.spark.legacyINT96");
        let leaves = self.schema().columns().iter();
        let marks = leaves.map(|leaf| match leaf.converted_type() {
            ConvertedType::DATE
            | ConvertedType::TIMESTAMP_MILLIS
            | ConvertedType::TIMESTAMP_MICROS => annotated,
            _ => int96 && leaf.physical_type() == Type::INT96,
        });
        marks.collect()
    }

    /// Whether a chunk's lower and upper bounds still hold once its values are rebased. If the
    /// lower one does, no value changes, and the chunk's indexes hold too.
    pub(crate) fn survives_rebase(&self, leaf: usize, of: Option<&Statistics>) -> (bool, bool) {
        if !self.legacy_leaves[leaf] {
            return (true, true);
        }
        let in_millis =
            self.schema().column(leaf).converted_type() == ConvertedType::TIMESTAMP_MILLIS;
        let second = if in_millis { 1_000 } else { 1_000_000 };
        match of {
            Some(Statistics::Int32(days)) => {
                let is_modern = |&day: &i32| day as i64 >= FIRST_GREGORIAN_DAY;
                (days.min_opt().is_some_and(is_modern), days.max_opt().is_some_and(is_modern))
            }
            Some(Statistics::Int64(ticks)) => {
                let lower = ticks.min_opt().is_some_and(|&min| min >= FIRST_MODERN_SECOND * second);
                // A zone's offset can carry a time from the end of 1899 into 1900.
                let out_of_reach = (FIRST_MODERN_SECOND + 2 * DAY_SECONDS) * second;
                (lower, lower || ticks.max_opt().is_some_and(|&max| max >= out_of_reach))
            }
            _ => (false, false),
        }
    }
}

/// Dates or timestamps of the legacy calendar, in the proleptic Gregorian one.
///
/// `zone` is one list of seconds, or null if the writer's time zone is unknown: the zone's offset
/// in the legacy calendar, then pairs of a time and of what clocks are corrected by from then on.
pub fn rebase(array: &ArrayRef, zone: &ArrayRef) -> Result<ArrayRef> {
    let second: i64 = match array.data_type() {
        DataType::Date32 => {
            let days = array.as_primitive::<Date32Type>();
            let rebased = |day: i32| day.wrapping_add(days_ahead(day as i64) as i32);
            return Ok(Arc::new(days.unary::<_, Date32Type>(rebased)));
        }
        DataType::Timestamp(TimeUnit::Millisecond, _) => 1_000,
        DataType::Timestamp(TimeUnit::Microsecond, _) => 1_000_000,
        other => return Err(Error::invalid(format!("{other} has no legacy calendar"))),
    };
    let ticks = promote(array, &DataType::Int64)?;
    let ticks = ticks.as_primitive::<Int64Type>();
    let is_modern = |tick: i64| tick >= FIRST_MODERN_SECOND * second;
    if ticks.values().iter().all(|&tick| is_modern(tick)) {
        return Ok(array.clone());
    }
    let zone = zone.as_list_opt::<i32>().and_then(|lists| lists.iter().next().flatten());
    let zone = zone.as_ref().and_then(|numbers| numbers.as_primitive_opt::<Int64Type>());
    let zone = zone.and_then(|numbers| numbers.values().split_first());
    let rebased = ticks.try_unary::<_, Int64Type, Error>(|tick| {
        if is_modern(tick) {
            return Ok(tick);
        }
        let (offset, corrections) = zone.ok_or_else(unknown_zone)?;
        let time = tick.div_euclid(second);
        let days = days_ahead((time + offset).div_euclid(DAY_SECONDS));
        let correction = corrections.chunks_exact(2).rfind(|pair| pair[0] <= time);
        Ok(tick + (days * DAY_SECONDS + correction.map_or(0, |pair| pair[1])) * second)
    })?;
    promote(&(Arc::new(rebased) as ArrayRef), array.data_type())
}

/// What to add to a legacy day to get the Gregorian day of the same name. A leap day that only the
/// Julian calendar has becomes 1 March.
fn days_ahead(day: i64) -> i64 {
    if day >= FIRST_GREGORIAN_DAY {
        return 0;
    }
    let year = (4 * (day - JULIAN_EPOCH_DAY) + 3).div_euclid(4 * 365 + 1);
    2 - year.div_euclid(100) + year.div_euclid(400)
}

fn unknown_zone() -> Error {
    Error::invalid(
        "a timestamp before 1900 is in Spark's legacy calendar, and its value depends on the \
         writer's time zone, which is not known; where the file names none, set \
         offload.spark.time-zone to the zone of the Spark that wrote it, such as UTC",
    )
}
