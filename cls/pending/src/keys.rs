//! Keys as `Record.key` holds them. Widening an integer or a decimal column does not change them.

use arrow_array::cast::AsArray;
use arrow_array::types::Decimal128Type;
use arrow_array::{Array, ArrayRef, Decimal128Array, Int64Array, RecordBatch, make_array};
use arrow_schema::DataType;
use offload_kernel::{Error, Result};
use offload_rows::flex::Value;

use crate::damaged;
use crate::decode::{batch_of, decode};
use crate::encode::{byte_strings, integers};
use crate::fields::{Layout, Node};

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
    if let Some(decimals) = array.as_primitive_opt::<Decimal128Type>() {
        keys.for_each(|(row, key)| key.extend(decimals.value(row).to_le_bytes()));
    } else if width_of(array.data_type()).is_some() {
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
            values.push(next_part(&mut keys, node.field.data_type()).ok_or_else(damaged)?);
        }
    }
    let arrays = layout.columns.iter().zip(&columns).map(|(node, parts)| column(node, parts));
    batch_of(layout, arrays.collect::<Result<_>>()?, columns.first().map_or(0, Vec::len))
}

/// `None` for a type whose values follow their length.
fn width_of(kind: &DataType) -> Option<usize> {
    match kind {
        DataType::Decimal128(..) => Some(16),
        DataType::Date32 | DataType::Timestamp(..) => Some(8),
        _ => kind.is_signed_integer().then_some(8),
    }
}

fn next_part<'a>(keys: &mut &'a [u8], kind: &DataType) -> Option<&'a [u8]> {
    let length = match width_of(kind) {
        Some(width) => width,
        None => u32::from_le_bytes(keys.split_off(..4)?.try_into().ok()?) as usize,
    };
    keys.split_off(..length)
}

fn column(node: &Node, parts: &[&[u8]]) -> Result<ArrayRef> {
    let kind = node.field.data_type();
    let longs = parts.iter().map(|part| i64::from_le_bytes(std::array::from_fn(|at| part[at])));
    let wides = parts.iter().map(|part| i128::from_le_bytes(std::array::from_fn(|at| part[at])));
    let data = match (kind, width_of(kind)) {
        (DataType::Decimal128(..), _) => Decimal128Array::from_iter_values(wides).into_data(),
        (DataType::Timestamp(..), _) => Int64Array::from_iter_values(longs).into_data(),
        (_, Some(_)) => return decode(node, &longs.map(Value::Int).collect::<Vec<_>>()),
        _ => return decode(node, &parts.iter().copied().map(Value::Blob).collect::<Vec<_>>()),
    };
    Ok(make_array(data.into_builder().data_type(kind.clone()).build()?))
}
