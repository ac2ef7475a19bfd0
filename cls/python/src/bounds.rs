//! What statistics prove about one test, for a manifest, a file or a row group alike.
//!
//! Values stay Python's integers, floats and bytes (see `model/values.py`), so that a list of
//! 100,000 of them is searched where it lies.

use pyo3::basic::CompareOp;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};

type Value<'py> = Bound<'py, PyAny>;

/// `Bounds` of `model/statistics.py`.
#[derive(FromPyObject)]
pub struct Bounds<'py> {
    lower: Option<Value<'py>>,
    upper: Option<Value<'py>>,
    may_be_null: bool,
    may_be_nan: bool,
    may_be_ordinary: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, IntoPyObject)]
pub struct Verdict(
    /// Some rows may pass.
    bool,
    /// Some rows may fail.
    bool,
    /// The run of an `In`'s values, or of a bitmap's bytes, that the rows may hold. The others
    /// need not travel.
    (usize, usize),
);

/// A `Test` of `model/predicate.py`.
pub struct Test<'py> {
    kind: Kind<'py>,
    negated: bool,
}

enum Kind<'py> {
    Compare(CompareOp, Value<'py>),
    In(Bound<'py, PyTuple>),
    /// The value of the first bit, and the bits.
    InBitmap(i128, Bound<'py, PyBytes>),
    IsNull,
    IsNan,
    StartsWith(Vec<u8>),
    /// Bounds say nothing, except that a null fails.
    Other,
}

impl<'py> Test<'py> {
    pub fn new(test: &Value<'py>) -> PyResult<Self> {
        let kind = match &*test.get_type().name()?.to_cow()? {
            "Compare" => {
                let operator = match &*test.getattr("operator")?.extract::<String>()? {
                    "<" => CompareOp::Lt,
                    "<=" => CompareOp::Le,
                    ">" => CompareOp::Gt,
                    _ => CompareOp::Ge,
                };
                Kind::Compare(operator, test.getattr("value")?)
            }
            "In" => Kind::In(test.getattr("values")?.cast_into()?),
            "InBitmap" => Kind::InBitmap(
                test.getattr("first")?.extract()?,
                test.getattr("bits")?.cast_into()?,
            ),
            "IsNull" => Kind::IsNull,
            "IsNan" => Kind::IsNan,
            "StartsWith" => Kind::StartsWith(test.getattr("prefix")?.extract()?),
            _ => Kind::Other,
        };
        Ok(Self { kind, negated: test.getattr("negated")?.is_truthy()? })
    }

    pub fn verdict(&self, bounds: &Bounds<'py>) -> PyResult<Verdict> {
        let values = self.values_within(bounds)?;
        let (mut passes, mut fails) = match bounds.may_be_ordinary {
            true => self.on_ordinary(bounds, values.0 < values.1)?,
            false => (false, false),
        };
        if bounds.may_be_nan {
            passes |= matches!(self.kind, Kind::IsNan | Kind::Other);
            fails |= !matches!(self.kind, Kind::IsNan);
        }
        if self.negated {
            (passes, fails) = (fails, passes);
        }
        if bounds.may_be_null {
            let null_passes = matches!(self.kind, Kind::IsNull) && !self.negated;
            passes |= null_passes;
            fails |= !null_passes;
        }
        Ok(Verdict(passes, fails, if passes && fails { values } else { (0, 0) }))
    }

    /// Whether values that are neither null nor NaN may pass, and may fail, before negation.
    fn on_ordinary(&self, bounds: &Bounds<'py>, any_listed: bool) -> PyResult<(bool, bool)> {
        let (lower, upper) = (bounds.lower.as_ref(), bounds.upper.as_ref());
        Ok(match &self.kind {
            Kind::IsNull | Kind::IsNan => (false, true),
            Kind::In(_) => {
                let is_constant = lower.zip(upper).map_or(Ok(false), |(low, high)| low.eq(high))?;
                (any_listed, !(any_listed && is_constant))
            }
            Kind::Compare(operator, value) => {
                // Comparisons are monotonic, so the ends decide; an open end lies beyond the value.
                let keeps_low = matches!(operator, CompareOp::Lt | CompareOp::Le);
                let holds = |end: &Value<'py>| end.rich_compare(value, *operator)?.is_truthy();
                let at_lower = lower.map_or(Ok(keeps_low), holds)?;
                let at_upper = upper.map_or(Ok(!keeps_low), holds)?;
                (at_lower || at_upper, !(at_lower && at_upper))
            }
            Kind::StartsWith(prefix) => {
                let order = |end: &Value<'py>| {
                    let bytes: Vec<u8> = end.extract()?;
                    PyResult::Ok(bytes[..bytes.len().min(prefix.len())].cmp(prefix))
                };
                let (low, high) = (lower.map(order).transpose()?, upper.map(order).transpose()?);
                let outside = low.is_some_and(|o| o.is_gt()) || high.is_some_and(|o| o.is_lt());
                let inside = low.is_some_and(|o| o.is_eq()) && high.is_some_and(|o| o.is_eq());
                (!outside, !inside)
            }
            Kind::InBitmap(..) => (any_listed, true),
            Kind::Other => (true, true),
        })
    }

    fn values_within(&self, bounds: &Bounds<'py>) -> PyResult<(usize, usize)> {
        if let Kind::InBitmap(first, bits) = &self.kind {
            let bytes = bits.as_bytes();
            let byte = |end: &Option<Value<'py>>, after: i128, open: usize| match end {
                Some(end) => {
                    let at = end.extract::<i128>()?.saturating_sub(*first).div_euclid(8) + after;
                    PyResult::Ok(at.clamp(0, bytes.len() as i128) as usize)
                }
                None => Ok(open),
            };
            let mut used = (byte(&bounds.lower, 0, 0)?..byte(&bounds.upper, 1, bytes.len())?)
                .filter(|&at| bytes[at] != 0);
            let run = used.next().map(|start| (start, used.next_back().unwrap_or(start) + 1));
            return Ok(run.unwrap_or((0, 0)));
        }
        let Kind::In(values) = &self.kind else { return Ok((0, 0)) };
        let count = |operator, end: &Value<'py>| {
            let (mut low, mut high) = (0, values.len());
            while low < high {
                let middle = (low + high) / 2;
                match values.get_item(middle)?.rich_compare(end, operator)?.is_truthy()? {
                    true => low = middle + 1,
                    false => high = middle,
                }
            }
            PyResult::Ok(low)
        };
        let start = bounds.lower.as_ref().map_or(Ok(0), |end| count(CompareOp::Lt, end))?;
        let end =
            bounds.upper.as_ref().map_or(Ok(values.len()), |end| count(CompareOp::Le, end))?;
        Ok((start, end))
    }
}

#[pyfunction]
pub fn verdict<'py>(test: &Value<'py>, bounds: Bounds<'py>) -> PyResult<Verdict> {
    Test::new(test)?.verdict(&bounds)
}
