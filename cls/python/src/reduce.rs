//! Reductions as a request carries them.

use offload_kernel::{aggregate_rows, top_rows};
use offload_protocol::{Aggregation, Computation, Measure, Request, SortColumn, Top};
use pyo3::prelude::*;

use crate::arrow::{Exported, import_batch};
use crate::expression::{Expression, unwrapped};
use crate::guarded;
use crate::request::variant;

#[pyclass(frozen)]
#[derive(Default)]
pub struct Reduction {
    pub aggregation: Option<Box<Aggregation>>,
    pub computation: Option<Box<Computation>>,
    pub top: Option<Box<Top>>,
}

impl Reduction {
    pub fn apply(&self, request: &mut Request) {
        request.aggregation.clone_from(&self.aggregation);
        request.computation.clone_from(&self.computation);
        request.top.clone_from(&self.top);
    }
}

#[pymethods]
impl Reduction {
    #[staticmethod]
    fn aggregate(
        keys: Vec<PyRef<Expression>>,
        measures: Vec<(String, Option<PyRef<Expression>>)>,
        schema: &[u8],
    ) -> PyResult<Self> {
        let measure = |(name, argument): (String, Option<PyRef<Expression>>)| {
            let argument = argument.map(|argument| Box::new(argument.0.clone()));
            Ok(Measure { function: variant(&name)?, argument })
        };
        let aggregation = Aggregation {
            keys: unwrapped(&keys),
            measures: measures.into_iter().map(measure).collect::<PyResult<_>>()?,
            schema: schema.to_vec(),
        };
        Ok(Self { aggregation: Some(Box::new(aggregation)), ..Self::default() })
    }

    #[staticmethod]
    fn compute(columns: Vec<PyRef<Expression>>, schema: &[u8]) -> Self {
        let computation = Computation { columns: unwrapped(&columns), schema: schema.to_vec() };
        Self { computation: Some(Box::new(computation)), ..Self::default() }
    }

    #[staticmethod]
    fn top(keys: Vec<(u32, bool, bool)>, count: u64) -> Self {
        let key =
            |(column, descending, nulls_first)| SortColumn { column, descending, nulls_first };
        let top = Top { keys: keys.into_iter().map(key).collect(), count };
        Self { top: Some(Box::new(top)), ..Self::default() }
    }

    fn reduce(&self, rows: &Bound<PyAny>) -> PyResult<Vec<Exported>> {
        let rows = import_batch(rows)?;
        let reduced = guarded(|| match (&self.aggregation, &self.top) {
            (Some(plan), _) => aggregate_rows(plan, &rows),
            (_, Some(plan)) => Ok(vec![top_rows(plan, &rows)?]),
            _ => Err(offload_kernel::Error::invalid("a computation reduces nothing")),
        })?;
        Ok(reduced.into_iter().map(Exported).collect())
    }
}
