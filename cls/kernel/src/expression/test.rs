//! Tests of operands against literals, which are prepared once: as a set, a pattern or a filter.

use ahash::AHashSet;
use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef};
use arrow_buffer::BooleanBuffer;
use arrow_row::{RowConverter, SortField};
use arrow_schema::DataType;
use offload_protocol::{Expression, ExpressionKind};

use super::value::Value;
use super::{bloom, bytes, numbers, pattern};
use crate::conform::promote;
use crate::ipc::read_batch;
use crate::{Error, Result};

/// A test of one column's values, whose answer for a null is ignored.
pub type ValueTest = Box<dyn Fn(&ArrayRef) -> Result<BooleanBuffer> + Send>;

pub struct Test {
    check: Check,
    negated: bool,
}

enum Check {
    IsNull,
    Values(ValueTest),
    KeyIn(RowConverter, AHashSet<Box<[u8]>>),
}

impl Test {
    pub fn compile(expression: &Expression) -> Result<Self> {
        let check = match expression.kind {
            ExpressionKind::IsNull => Check::IsNull,
            ExpressionKind::KeyIn => {
                let batch = read_batch(&expression.values)?;
                let fields =
                    batch.columns().iter().map(|key| SortField::new(key.data_type().clone()));
                let converter = RowConverter::new(fields.collect())?;
                let rows = converter.convert_columns(batch.columns())?;
                Check::KeyIn(converter, rows.iter().map(|row| row.data().into()).collect())
            }
            kind => {
                let literals = read_batch(&expression.values)?.column(0).clone();
                let only = || literals.as_binary::<i64>().value(0);
                Check::Values(match literals.data_type() {
                    _ if kind == ExpressionKind::Matches => pattern::compile(only())?,
                    _ if kind == ExpressionKind::MayBeIn => bloom::compile(only())?,
                    DataType::LargeBinary => bytes::compile(kind, &literals)?,
                    _ => numbers::compile(kind, &literals)?,
                })
            }
        };
        Ok(Self { check, negated: expression.negated })
    }

    /// Whether the answer for a null is unknown.
    pub fn is_strict(&self) -> bool {
        matches!(self.check, Check::Values(_))
    }

    pub fn apply(&self, operands: &[Value]) -> Result<Value> {
        let (holds, nulls) = match (&self.check, operands) {
            (Check::IsNull, [operand]) => (!&operand.valid_rows(), None),
            (Check::Values(test), [operand]) => match operand.array.logical_nulls() {
                Some(nulls) if nulls.null_count() == nulls.len() => {
                    (nulls.inner().clone(), Some(nulls))
                }
                nulls => (test(&operand.plain()?)?, nulls),
            },
            (Check::KeyIn(converter, keys), _) => {
                let kinds = converter.convert_rows([])?;
                let arrays = operands.iter().zip(&kinds);
                let arrays =
                    arrays.map(|(operand, kind)| promote(&operand.array, kind.data_type()));
                let rows = converter.convert_columns(&arrays.collect::<Result<Vec<_>>>()?)?;
                let is_key = |row| keys.contains(rows.row(row).data());
                (BooleanBuffer::collect_bool(rows.num_rows(), is_key), None)
            }
            _ => return Err(Error::invalid("a test needs exactly one operand")),
        };
        let value = Value::boolean(if self.negated { !&holds } else { holds }, nulls);
        Ok(value.failing(operands.iter().flat_map(|operand| &operand.failed)))
    }
}

pub fn unfit(kind: ExpressionKind, column: &DataType) -> Error {
    Error::invalid(format!("{kind:?} cannot test {column}"))
}
