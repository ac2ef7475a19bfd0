//! A hash table of deleted keys. pyarrow's `is_in` would build its table anew for every batch.

use ahash::AHashMap;
use arrow_array::BooleanArray;
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_buffer::BooleanBuffer;
use arrow_row::{RowConverter, SortField};
use arrow_select::filter::filter_record_batch;
use pyo3::prelude::*;

use crate::arrow::{Exported, import_batch};
use crate::guarded;

#[pyclass(frozen)]
pub struct KeyTable {
    converter: RowConverter,
    newest: AHashMap<Box<[u8]>, i64>,
}

#[pymethods]
impl KeyTable {
    #[new]
    fn new(py: Python, rows: &Bound<PyAny>) -> PyResult<Self> {
        let rows = import_batch(rows)?;
        py.detach(|| {
            guarded(|| {
                let (keys, sequence) = rows.columns().split_at(rows.num_columns() - 1);
                let fields = keys.iter().map(|key| SortField::new(key.data_type().clone()));
                let converter = RowConverter::new(fields.collect())?;
                let numbers = sequence[0].as_primitive::<Int64Type>().values();
                let mut newest = AHashMap::with_capacity(rows.num_rows());
                for (key, &number) in converter.convert_columns(keys)?.iter().zip(numbers) {
                    let known = newest.entry(key.data().into()).or_insert(number);
                    *known = number.max(*known);
                }
                Ok(Self { converter, newest })
            })
        })
    }

    fn survivors(
        &self,
        py: Python,
        rows: &Bound<PyAny>,
        keys: &Bound<PyAny>,
        sequence: i64,
    ) -> PyResult<Exported> {
        let (rows, keys) = (import_batch(rows)?, import_batch(keys)?);
        py.detach(|| {
            guarded(|| {
                let keys = self.converter.convert_columns(keys.columns())?;
                let live = BooleanBuffer::collect_bool(keys.num_rows(), |row| {
                    self.newest.get(keys.row(row).data()).is_none_or(|&newest| newest <= sequence)
                });
                Ok(Exported(filter_record_batch(&rows, &BooleanArray::new(live, None))?))
            })
        })
    }
}
