//! The kernel and the aligned writer as a Python module; `_native.pyi` documents it.

mod allocator;
mod arrow;
mod bounds;
mod expression;
mod footer;
mod input;
mod keys;
mod plan;
mod reduce;
mod reply;
mod request;
mod rows;
mod scan;
mod server;
mod writer;

use offload_kernel::Error;
use pyo3::create_exception;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

create_exception!(_native, NativeError, PyException);
create_exception!(_native, ChecksumError, NativeError);
create_exception!(_native, RangeError, NativeError);

/// Run native work, turning its errors and panics into Python's.
fn guarded<T>(work: impl FnOnce() -> offload_kernel::Result<T>) -> PyResult<T> {
    Error::catching(work).map_err(|error| match error {
        Error::ChecksumMismatch => ChecksumError::new_err(error.to_string()),
        Error::Overflow => RangeError::new_err(error.to_string()),
        Error::Input(cause) if cause.is::<PyErr>() => *cause.downcast().expect("just checked"),
        _ => NativeError::new_err(error.to_string()),
    })
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    // Panics become exceptions, so they need not be printed too.
    std::panic::set_hook(Box::new(|_| {}));
    offload_kernel::PYARROW_CAST.get_or_init(|| arrow::pyarrow_cast);
    module.add("NativeError", module.py().get_type::<NativeError>())?;
    module.add("ChecksumError", module.py().get_type::<ChecksumError>())?;
    module.add("RangeError", module.py().get_type::<RangeError>())?;
    module.add("FORMAT_VERSION", offload_kernel::alignment::FORMAT_VERSION)?;
    module.add("PROTOCOL_VERSION", offload_protocol::VERSION)?;
    module.add("FEATURES", offload_kernel::features().collect::<Vec<_>>())?;
    module.add("MAX_REQUEST_BYTES", offload_protocol::MAX_REQUEST_BYTES)?;
    module.add("MAX_REPLY_BYTES", offload_protocol::MAX_REPLY_BYTES)?;
    rows::register(module)?;
    server::register(module)?;
    module.add_function(wrap_pyfunction!(allocator::use_huge_pages_in_thread, module)?)?;
    module.add_class::<arrow::Exported>()?;
    module.add_function(wrap_pyfunction!(bounds::verdict, module)?)?;
    module.add_class::<footer::Footer>()?;
    module.add_function(wrap_pyfunction!(plan::plan_row_groups, module)?)?;
    module.add_class::<reduce::Reduction>()?;
    module.add_function(wrap_pyfunction!(expression::bloom_filter, module)?)?;
    module.add_function(wrap_pyfunction!(expression::takes_pattern, module)?)?;
    module.add_class::<expression::Expression>()?;
    module.add_class::<keys::KeyTable>()?;
    module.add_class::<request::Projection>()?;
    module.add_class::<request::Positions>()?;
    module.add_class::<scan::RowGroupScan>()?;
    module.add_class::<reply::Reply>()?;
    module.add_function(wrap_pyfunction!(reply::merge_batches, module)?)?;
    module.add_class::<writer::AlignedWriter>()
}
