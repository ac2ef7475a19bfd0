//! Turns what a file holds into the schema being read: reordered, promoted and filled in.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{
    Array, ArrayRef, ListArray, MapArray, StructArray, UInt32Array, make_array, new_null_array,
};
use arrow_buffer::NullBuffer;
use arrow_cast::{CastOptions, cast_with_options};
use arrow_schema::{DataType, FieldRef, Fields};
use arrow_select::take::take;
use offload_protocol::{Origin, OriginKind};

use crate::calendar::rebase;
use crate::cast::{as_pyarrow, exactly};
use crate::{Error, Result};

pub struct Conformer {
    /// Each of one row.
    pub constants: Vec<ArrayRef>,
}

impl Conformer {
    /// `rows` values of type `target`; `stored` is what the file gave, unless they are constant.
    pub fn conform(
        &self,
        origin: &Origin,
        stored: Option<&ArrayRef>,
        target: &DataType,
        rows: usize,
    ) -> Result<ArrayRef> {
        if origin.kind == OriginKind::Constant {
            return self.repeat(origin.constant as usize, target, rows);
        }
        let stored = stored.ok_or_else(mismatch)?;
        let constant = || self.constants.get(origin.constant as usize).ok_or_else(mismatch);
        let named = |error| Error::invalid(format!("column {:?}: {error}", origin.stored_name));
        match (origin.kind, target, &origin.children[..]) {
            (OriginKind::Leaf, ..) => promote(stored, target).map_err(named),
            (OriginKind::Exact, ..) => exactly(stored, target).map_err(named),
            (OriginKind::Cast, ..) => promote(stored, constant()?.data_type())
                .and_then(|written| as_pyarrow(&written, target))
                .map_err(named),
            (OriginKind::Legacy, _, [conversion]) => {
                let rebased = rebase(stored, constant()?).map_err(named)?;
                self.conform(conversion, Some(&rebased), target, rows)
            }
            (OriginKind::Struct, DataType::Struct(fields), children) => {
                let stored = stored.as_struct_opt().ok_or_else(mismatch)?;
                let child = |origin: &Origin, _| stored.column_by_name(&origin.stored_name);
                Ok(Arc::new(self.fields(stored, children, fields, child)?))
            }
            (OriginKind::Map, DataType::Map(entries, sorted), children) => {
                let stored = stored.as_map_opt().ok_or_else(mismatch)?;
                let DataType::Struct(fields) = entries.data_type() else { return Err(mismatch()) };
                let child = |_: &Origin, index| stored.entries().columns().get(index);
                let pairs = self.fields(stored.entries(), children, fields, child)?;
                let (offsets, nulls) = (stored.offsets().clone(), stored.nulls().cloned());
                Ok(Arc::new(MapArray::try_new(entries.clone(), offsets, pairs, nulls, *sorted)?))
            }
            (OriginKind::List, _, [element]) => {
                let stored = stored.as_list_opt::<i32>().ok_or_else(mismatch)?;
                let [field] = children_of(target) else { return Err(mismatch()) };
                let values = stored.values();
                let values =
                    self.conform(element, Some(values), field.data_type(), values.len())?;
                let (offsets, nulls) = (stored.offsets().clone(), stored.nulls().cloned());
                let list = ListArray::try_new(field.clone(), offsets, values, nulls)?;
                promote(&(Arc::new(list) as ArrayRef), target)
            }
            _ => Err(mismatch()),
        }
    }

    fn fields<'a>(
        &self,
        stored: &StructArray,
        origins: &[Origin],
        fields: &Fields,
        child: impl Fn(&Origin, usize) -> Option<&'a ArrayRef>,
    ) -> Result<StructArray> {
        let conformed = origins.iter().zip(fields).enumerate().map(|(index, (origin, field))| {
            self.conform(origin, child(origin, index), field.data_type(), stored.len())
        });
        let arrays = conformed.collect::<Result<_>>()?;
        Ok(StructArray::try_new_with_length(
            fields.clone(),
            arrays,
            stored.nulls().cloned(),
            stored.len(),
        )?)
    }

    fn repeat(&self, index: usize, target: &DataType, rows: usize) -> Result<ArrayRef> {
        let constant = self.constants.get(index).ok_or_else(mismatch)?;
        if constant.logical_null_count() > 0 {
            return Ok(new_null_array(target, rows));
        }
        Ok(take(&promote(constant, target)?, &UInt32Array::from_value(0, rows), None)?)
    }
}

/// The fields that an origin's children stand for.
pub fn children_of(kind: &DataType) -> &[FieldRef] {
    match kind {
        DataType::Struct(fields) => fields,
        DataType::Map(entries, _) => children_of(entries.data_type()),
        DataType::List(field) | DataType::LargeList(field) | DataType::FixedSizeList(field, _) => {
            std::slice::from_ref(field)
        }
        _ => &[],
    }
}

/// One field of a struct, null where the struct is.
pub fn struct_field(array: &ArrayRef, position: usize) -> Result<ArrayRef> {
    let field = array.as_struct_opt().and_then(|outer| outer.columns().get(position));
    let field = field.ok_or_else(mismatch)?;
    if array.null_count() == 0 || field.data_type().is_null() {
        return Ok(field.clone());
    }
    let nulls = NullBuffer::union(array.nulls(), field.nulls());
    Ok(make_array(field.to_data().into_builder().nulls(nulls).build()?))
}

/// The values that a dictionary array stands for; any other array as it is.
pub fn without_codes(array: ArrayRef) -> Result<ArrayRef> {
    match array.as_any_dictionary_opt() {
        Some(coded) => Ok(take(coded.values(), coded.keys(), None)?),
        None => Ok(array),
    }
}

/// Cast, failing where a value does not fit. A time zone is a label: it never moves an instant.
pub fn promote(array: &ArrayRef, target: &DataType) -> Result<ArrayRef> {
    let strict = CastOptions { safe: false, ..Default::default() };
    let relabel = |array: &ArrayRef, kind: &DataType| -> Result<ArrayRef> {
        Ok(make_array(array.to_data().into_builder().data_type(kind.clone()).build()?))
    };
    match (array.data_type(), target) {
        (stored, _) if stored == target => Ok(array.clone()),
        (DataType::Timestamp(unit, Some(_)), _) => {
            promote(&relabel(array, &DataType::Timestamp(*unit, None))?, target)
        }
        (_, DataType::Timestamp(unit, Some(_))) => {
            relabel(&promote(array, &DataType::Timestamp(*unit, None))?, target)
        }
        _ => Ok(cast_with_options(array, target, &strict)?),
    }
}

fn mismatch() -> Error {
    Error::invalid("the file's columns are not those that the request describes")
}
