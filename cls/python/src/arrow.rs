//! Arrow data to and from Python through the C data interface, which ties us to no pyarrow version.

use arrow_array::ffi::{FFI_ArrowArray, FFI_ArrowSchema, from_ffi};
use arrow_array::{Array, ArrayRef, RecordBatch, RecordBatchOptions, StructArray};
use arrow_schema::{DataType, Field, Schema};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::guarded;

#[pyclass(frozen)]
pub struct Exported(pub RecordBatch);

impl From<Schema> for Exported {
    fn from(schema: Schema) -> Self {
        Self(RecordBatch::new_empty(schema.into()))
    }
}

#[pymethods]
impl Exported {
    #[getter]
    fn num_rows(&self) -> usize {
        self.0.num_rows()
    }

    fn __arrow_c_schema__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyCapsule>> {
        let schema = guarded(|| Ok(FFI_ArrowSchema::try_from(self.0.schema_ref().as_ref())?))?;
        PyCapsule::new_with_value(py, schema, c"arrow_schema")
    }

    #[pyo3(signature = (requested_schema = None))]
    fn __arrow_c_array__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Option<Bound<PyAny>>,
    ) -> PyResult<(Bound<'py, PyCapsule>, Bound<'py, PyCapsule>)> {
        // The protocol lets a producer ignore it.
        drop(requested_schema);
        let array = FFI_ArrowArray::new(&StructArray::from(self.0.clone()).into_data());
        Ok((self.__arrow_c_schema__(py)?, PyCapsule::new_with_value(py, array, c"arrow_array")?))
    }
}

/// Cast with pyarrow's default checks.
pub fn pyarrow_cast(array: &ArrayRef, target: &DataType) -> offload_kernel::Result<ArrayRef> {
    let batch = Exported(RecordBatch::try_from_iter_with_nullable([("", array.clone(), true)])?);
    let schema = Exported::from(Schema::new(vec![Field::new("", target.clone(), true)]));
    let cast = Python::attach(|py| {
        let pyarrow = py.import("pyarrow")?;
        let schema = pyarrow.call_method1("schema", (schema,))?;
        let batch = pyarrow.call_method1("record_batch", (batch,))?;
        import_batch(&batch.call_method1("cast", (schema,))?)
    })?;
    Ok(cast.column(0).clone())
}

pub fn import_batch(batch: &Bound<PyAny>) -> PyResult<RecordBatch> {
    let (schema, array): (Bound<PyCapsule>, Bound<PyCapsule>) =
        batch.call_method0("__arrow_c_array__")?.extract()?;
    let schema = schema.pointer_checked(Some(c"arrow_schema"))?.cast::<FFI_ArrowSchema>();
    let array = array.pointer_checked(Some(c"arrow_array"))?.cast::<FFI_ArrowArray>();
    guarded(|| {
        // SAFETY: capsules of these names hold these structs, and `from_raw` takes ownership.
        let data = unsafe { from_ffi(FFI_ArrowArray::from_raw(array.as_ptr()), schema.as_ref())? };
        let options = RecordBatchOptions::new().with_row_count(Some(data.len()));
        let (fields, columns, _) = StructArray::from(data).into_parts();
        Ok(RecordBatch::try_new_with_options(Schema::new(fields).into(), columns, &options)?)
    })
}
