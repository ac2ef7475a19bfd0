//! Evaluates a predicate to the rows where it is true. Negation is already in its leaves, so
//! "false" and "unknown" need not be told apart.

mod bloom;
mod bytes;
mod numbers;
mod pattern;

use ahash::AHashSet;
use arrow_array::cast::AsArray;
use arrow_array::types::UInt32Type;
use arrow_array::{Array, ArrayRef};
use arrow_buffer::BooleanBuffer;
use arrow_row::{RowConverter, SortField};
use arrow_schema::DataType;
use offload_protocol::{Filter, FilterKind};

pub use self::bloom::bloom_filter;
pub use self::pattern::check_pattern;
use crate::conform::promote;
use crate::ipc::read_batch;
use crate::{Error, Result};

/// A test of one column's values, whose answer for a null is ignored.
type ValueTest = Box<dyn Fn(&ArrayRef) -> Result<BooleanBuffer>>;

pub enum Predicate {
    And(Vec<Predicate>),
    Or(Vec<Predicate>),
    IsNull { column: u32, negated: bool },
    Values { column: u32, negated: bool, test: ValueTest },
    KeyIn { columns: Vec<u32>, negated: bool, converter: RowConverter, keys: AHashSet<Box<[u8]>> },
}

impl Predicate {
    pub fn compile(filter: &Filter) -> Result<Self> {
        let negated = filter.negated;
        let terms = || filter.terms.iter().map(Self::compile).collect::<Result<_>>();
        Ok(match (filter.kind, &filter.columns[..]) {
            (FilterKind::And, _) => Self::And(terms()?),
            (FilterKind::Or, _) => Self::Or(terms()?),
            (FilterKind::KeyIn, columns) => {
                let batch = read_batch(&filter.values)?;
                let fields =
                    batch.columns().iter().map(|key| SortField::new(key.data_type().clone()));
                let converter = RowConverter::new(fields.collect())?;
                let rows = converter.convert_columns(batch.columns())?;
                let keys = rows.iter().map(|row| row.data().into()).collect();
                Self::KeyIn { columns: columns.to_vec(), negated, converter, keys }
            }
            (FilterKind::IsNull, &[column]) => Self::IsNull { column, negated },
            (kind, &[column]) => {
                let literals = read_batch(&filter.values)?.column(0).clone();
                let only = || literals.as_binary::<i64>().value(0);
                let test = match literals.data_type() {
                    _ if kind == FilterKind::Matches => pattern::compile(only())?,
                    _ if kind == FilterKind::MayBeIn => bloom::compile(only())?,
                    DataType::LargeBinary => bytes::compile(kind, &literals)?,
                    _ => numbers::compile(kind, &literals)?,
                };
                Self::Values { column, negated, test }
            }
            _ => return Err(Error::invalid("a test needs exactly one column")),
        })
    }

    /// The rows in which all `terms` are true.
    pub fn all(
        terms: &[Self],
        column_at: &dyn Fn(u32) -> ArrayRef,
        rows: usize,
    ) -> Result<BooleanBuffer> {
        terms.iter().try_fold(BooleanBuffer::new_set(rows), |all, term| {
            Ok(&all & &term.evaluate(column_at, rows)?)
        })
    }

    fn evaluate(&self, column_at: &dyn Fn(u32) -> ArrayRef, rows: usize) -> Result<BooleanBuffer> {
        let flipped = |holds: BooleanBuffer, negated: bool| if negated { !&holds } else { holds };
        match self {
            Self::And(terms) => Self::all(terms, column_at, rows),
            Self::Or(terms) => {
                terms.iter().try_fold(BooleanBuffer::new_unset(rows), |any, term| {
                    Ok(&any | &term.evaluate(column_at, rows)?)
                })
            }
            Self::IsNull { column, negated } => {
                let nulls = column_at(*column).logical_nulls();
                let valid =
                    nulls.map_or_else(|| BooleanBuffer::new_set(rows), |nulls| nulls.into_inner());
                Ok(flipped(valid, !negated))
            }
            Self::Values { column, negated, test } => {
                let array = column_at(*column);
                match array.logical_nulls() {
                    Some(nulls) if nulls.null_count() == rows => Ok(nulls.into_inner()),
                    Some(nulls) => {
                        Ok(&flipped(test_values(test, &array)?, *negated) & nulls.inner())
                    }
                    None => Ok(flipped(test_values(test, &array)?, *negated)),
                }
            }
            Self::KeyIn { columns, negated, converter, keys } => {
                let kinds = converter.convert_rows([])?;
                let arrays = columns
                    .iter()
                    .zip(&kinds)
                    .map(|(&at, kind)| promote(&column_at(at), kind.data_type()));
                let encoded = converter.convert_columns(&arrays.collect::<Result<Vec<_>>>()?)?;
                Ok(BooleanBuffer::collect_bool(rows, |row| {
                    keys.contains(encoded.row(row).data()) != *negated
                }))
            }
        }
    }
}

/// A dictionary array's words are tested once each.
fn test_values(test: &ValueTest, array: &ArrayRef) -> Result<BooleanBuffer> {
    let Some(coded) = array.as_dictionary_opt::<UInt32Type>() else { return test(array) };
    let holds: Vec<bool> = test(coded.values())?.iter().collect();
    let codes = coded.keys().values();
    Ok(BooleanBuffer::collect_bool(codes.len(), |row| holds[codes[row] as usize]))
}

fn unfit(kind: FilterKind, column: &DataType) -> Error {
    Error::invalid(format!("{kind:?} cannot test {column}"))
}
