//! Expressions as a request carries them, and the client's share of the tests for joins and text.

use offload_protocol as protocol;
use pyo3::prelude::*;

use crate::arrow::import_batch;
use crate::guarded;
use crate::request::variant;

#[pyclass(frozen)]
pub struct Expression(pub protocol::Expression);

#[pymethods]
impl Expression {
    #[new]
    #[pyo3(signature = (
        kind, arguments = Vec::new(), *, negated = false, columns = Vec::new(), values = None,
        call = None
    ))]
    fn new(
        kind: &str,
        arguments: Vec<PyRef<Self>>,
        negated: bool,
        columns: Vec<u32>,
        values: Option<&[u8]>,
        call: Option<(String, Vec<u8>)>,
    ) -> PyResult<Self> {
        let (function, result_type) = call.unzip();
        Ok(Self(protocol::Expression {
            kind: variant(kind)?,
            negated,
            columns,
            values: values.unwrap_or_default().to_vec(),
            arguments: unwrapped(&arguments),
            function,
            result_type,
        }))
    }
}

pub fn unwrapped(expressions: &[PyRef<Expression>]) -> Vec<protocol::Expression> {
    expressions.iter().map(|expression| expression.0.clone()).collect()
}

#[pyfunction]
pub fn bloom_filter(py: Python, keys: &Bound<PyAny>) -> PyResult<Vec<u8>> {
    let keys = import_batch(keys)?;
    py.detach(|| guarded(|| offload_kernel::bloom_filter(keys.column(0))))
}

#[pyfunction]
pub fn takes_pattern(pattern: &[u8]) -> bool {
    offload_kernel::check_pattern(pattern).is_ok()
}
