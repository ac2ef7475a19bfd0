//! Keys as `Record.key` holds them. Promoting an integer column does not change them.

use arrow_array::{ArrayRef, RecordBatch};
use offload_kernel::{Error, Result};
use offload_rows::flex::Value;

use crate::damaged;
use crate::decode::{batch_of, decode};
use crate::encode::{byte_strings, integers};
use crate::fields::Layout;

/// The key of each row. `layout` has just the key columns, which the batch has by name.
pub fn encode(layout: &Layout, batch: &RecordBatch) -> Result<Vec<Vec<u8>>> {
    let mut keys = vec![Vec::new(); batch.num_rows()];
    for node in &layout.columns {
        let array = batch.column_by_name(node.field.name()).filter(|array| array.null_count() == 0);
        append(array.ok_or_else(|| Error::invalid("a key is missing or null"))?, &mut keys)?;
    }
    Ok(keys)
}

fn append(array: &ArrayRef, keys: &mut [Vec<u8>]) -> Result<()> {
    let keys = keys.iter_mut().enumerate();
    if array.data_type().is_signed_integer() {
        let number = integers(array)?;
        keys.for_each(|(row, key)| key.extend(number(row).to_le_bytes()));
    } else {
        let bytes = byte_strings(array)?;
        for (row, key) in keys {
            key.extend((bytes(row).len() as u32).to_le_bytes());
            key.extend(bytes(row));
        }
    }
    Ok(())
}

/// The columns of keys that follow one another.
pub fn decode_all(layout: &Layout, mut keys: &[u8]) -> Result<RecordBatch> {
    let mut columns = vec![Vec::new(); layout.columns.len()];
    while !keys.is_empty() && !columns.is_empty() {
        for (node, values) in layout.columns.iter().zip(&mut columns) {
            let part = next_part(&mut keys, node.field.data_type().is_signed_integer());
            values.push(part.ok_or_else(damaged)?);
        }
    }
    let arrays = layout.columns.iter().zip(&columns).map(|(node, values)| decode(node, values));
    batch_of(layout, arrays.collect::<Result<_>>()?, columns.first().map_or(0, Vec::len))
}

fn next_part<'a>(keys: &mut &'a [u8], is_integer: bool) -> Option<Value<'a>> {
    if is_integer {
        return Some(Value::Int(i64::from_le_bytes(keys.split_off(..8)?.try_into().ok()?)));
    }
    let length = u32::from_le_bytes(keys.split_off(..4)?.try_into().ok()?);
    Some(Value::Blob(keys.split_off(..length as usize)?))
}
