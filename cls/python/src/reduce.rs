//! Reductions as a request carries them, and the client's share of the filters for joins and text.

use offload_protocol::{Aggregation, Measure, SortKey, Top, Wide};
use pyo3::prelude::*;

use crate::arrow::import_batch;
use crate::guarded;
use crate::request::variant;

#[derive(FromPyObject)]
struct Step {
    kind: String,
    domain: String,
    left: u32,
    right: u32,
    lowest: i128,
    highest: i128,
    real: f64,
}

impl Step {
    fn convert(self) -> PyResult<offload_protocol::Step> {
        let Self { kind, domain, left, right, lowest, highest, real } = self;
        let [lowest, highest] =
            [lowest, highest].map(|value| Wide { low: value as u64, high: (value >> 64) as i64 });
        let (kind, domain) = (variant(&kind)?, variant(&domain)?);
        Ok(offload_protocol::Step { kind, domain, left, right, lowest, highest, real })
    }
}

#[pyclass(frozen)]
pub struct Reduction {
    pub aggregation: Option<Box<Aggregation>>,
    pub top: Option<Box<Top>>,
}

#[pymethods]
impl Reduction {
    #[staticmethod]
    fn aggregate(
        key_count: u32,
        steps: Vec<Step>,
        measures: Vec<(String, u32)>,
        schema: &[u8],
    ) -> PyResult<Self> {
        let measure = |(name, step): (String, u32)| Ok(Measure { function: variant(&name)?, step });
        let aggregation = Aggregation {
            key_count,
            steps: steps.into_iter().map(Step::convert).collect::<PyResult<_>>()?,
            measures: measures.into_iter().map(measure).collect::<PyResult<_>>()?,
            schema: schema.to_vec(),
        };
        Ok(Self { aggregation: Some(Box::new(aggregation)), top: None })
    }

    #[staticmethod]
    fn top(keys: Vec<(u32, bool, bool)>, count: u64) -> Self {
        let key = |(column, descending, nulls_first)| SortKey { column, descending, nulls_first };
        let top = Top { keys: keys.into_iter().map(key).collect(), count };
        Self { aggregation: None, top: Some(Box::new(top)) }
    }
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
