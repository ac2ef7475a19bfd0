//! The row-group statistics of a footer, less those that cannot be trusted.

use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray, RecordBatch};
use arrow_schema::{DataType, Field};
use arrow_select::nullif::nullif;
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use parquet::basic::{ColumnOrder, SortOrder, Type};
use parquet::file::statistics::Statistics;

use crate::Result;
use crate::footer::Footer;

impl Footer {
    /// A row for each row group, with the bounds of `leaf` as values of its Arrow type `kind`.
    pub fn statistics(&self, leaf: usize, kind: &DataType) -> Result<RecordBatch> {
        let field = Field::new("leaf", kind.clone(), true);
        let converter = StatisticsConverter::from_column_index(leaf, &field, self.schema())?
            .with_missing_null_counts_as_zero(false);
        let groups = self.metadata.row_groups();
        let holds = |test: &dyn Fn(&Statistics) -> bool| -> BooleanArray {
            let of_groups = groups.iter().map(|group| group.column(leaf).statistics());
            of_groups.map(|statistics| Some(statistics.is_some_and(test))).collect()
        };
        let survives = |of: &Statistics| self.survives_rebase(leaf, Some(of));
        let bad_lower = holds(&|of| !(self.is_ordered(leaf, of) && survives(of).0));
        let bad_upper = holds(&|of| !(self.is_ordered(leaf, of) && survives(of).1));
        let attained = holds(&|of| of.min_is_exact() && of.max_is_exact() && survives(of).0);
        Ok(RecordBatch::try_from_iter_with_nullable([
            ("lower", nullif(&converter.row_group_mins(groups)?, &bad_lower)?, true),
            ("upper", nullif(&converter.row_group_maxes(groups)?, &bad_upper)?, true),
            ("null_count", Arc::new(converter.row_group_null_counts(groups)?) as ArrayRef, true),
            ("nan_count", Arc::new(converter.row_group_nan_counts(groups)?), true),
            ("attained", Arc::new(attained), true),
        ])?)
    }

    /// Old writers compared every value as signed, which is wrong for bytes and unsigned integers.
    pub(crate) fn is_ordered(&self, leaf: usize, statistics: &Statistics) -> bool {
        let column = self.schema().column(leaf);
        let order = self.metadata.file_metadata().column_order(leaf);
        let declared = match order {
            ColumnOrder::TYPE_DEFINED_ORDER(order) => order != SortOrder::UNDEFINED,
            ColumnOrder::IEEE_754_TOTAL_ORDER => true,
            ColumnOrder::UNDEFINED => false,
            _ => return false,
        };
        let modern = declared && !statistics.is_min_max_deprecated();
        match column.physical_type() {
            Type::INT96 => false,
            Type::BOOLEAN | Type::FLOAT | Type::DOUBLE => true,
            Type::INT32 | Type::INT64 => modern || column.sort_order() == SortOrder::SIGNED,
            // Bytes that hold signed numbers have been ordered wrongly even by recent writers.
            Type::BYTE_ARRAY => modern && column.sort_order() == SortOrder::UNSIGNED,
            Type::FIXED_LEN_BYTE_ARRAY => modern,
        }
    }
}
