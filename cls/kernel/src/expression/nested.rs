//! Functions of lists and maps. A map counts as a list, of keys to search and of values to take.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, Int64Array, UInt64Array};
use arrow_buffer::ArrowNativeType;
use arrow_ord::ord::make_comparator;
use arrow_schema::DataType;
use arrow_select::take::take;

use super::functions::nulls_of_any;
use super::parameters::integers;
use crate::Result;
use crate::conform::{promote, without_codes};
use crate::lanes::{mistyped, sortable};

struct Entries<'a> {
    /// Where those of each row are.
    ranges: Vec<Range<usize>>,
    keys: &'a ArrayRef,
    values: &'a ArrayRef,
}

fn entries_of(array: &ArrayRef) -> Result<Entries<'_>> {
    fn ranges(offsets: &[impl ArrowNativeType]) -> Vec<Range<usize>> {
        offsets.windows(2).map(|pair| pair[0].as_usize()..pair[1].as_usize()).collect()
    }
    let (ranges, keys, values) = if let Some(map) = array.as_map_opt() {
        (ranges(map.offsets()), map.keys(), map.values())
    } else if let Some(list) = array.as_list_opt::<i32>() {
        (ranges(list.offsets()), list.values(), list.values())
    } else {
        let list = array.as_list_opt::<i64>().ok_or_else(mistyped)?;
        (ranges(list.offsets()), list.values(), list.values())
    };
    Ok(Entries { ranges, keys, values })
}

pub fn size(arguments: &[ArrayRef], _: &DataType) -> Result<ArrayRef> {
    let [array] = arguments else { return Err(mistyped()) };
    let sizes = entries_of(array)?.ranges.iter().map(|range| range.len() as i64).collect();
    Ok(Arc::new(Int64Array::new(sizes, array.logical_nulls())))
}

pub fn find(arguments: &[ArrayRef], _: &DataType) -> Result<ArrayRef> {
    let [array, wanted] = arguments else { return Err(mistyped()) };
    let Entries { ranges, keys, .. } = entries_of(array)?;
    let keys = without_codes(keys.clone())?;
    let wanted = sortable(promote(wanted, keys.data_type())?);
    let compare = make_comparator(&sortable(keys), &wanted, Default::default())?;
    let positions = ranges.into_iter().enumerate().map(|(row, mut range)| {
        range.position(|entry| compare(entry, row).is_eq()).map_or(0, |at| at as i64 + 1)
    });
    Ok(Arc::new(Int64Array::new(positions.collect(), nulls_of_any(arguments))))
}

pub fn element(arguments: &[ArrayRef], kind: &DataType) -> Result<ArrayRef> {
    let [array, positions] = arguments else { return Err(mistyped()) };
    let Entries { ranges, values, .. } = entries_of(array)?;
    let (positions, nulls) = (integers(positions)?, nulls_of_any(arguments));
    let picks = ranges.into_iter().enumerate().map(|(row, mut range)| {
        let entry = match positions[row] {
            _ if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) => None,
            0 => None,
            position @ 1.. => range.nth(position as usize - 1),
            position => range.nth_back(!position as usize),
        };
        entry.map(|entry| entry as u64)
    });
    promote(&take(values, &picks.collect::<UInt64Array>(), None)?, kind)
}
