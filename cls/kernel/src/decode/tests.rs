//! The decoders against arrow-rs's own reader, on files of every type, nesting and encoding.

use std::sync::Arc;

use arrow_array::*;
use arrow_buffer::{BooleanBuffer, NullBuffer, OffsetBuffer};
use arrow_cast::cast;
use arrow_schema::{DataType, Field, TimeUnit};
use arrow_select::{concat::concat, filter::filter, take::take};
use bytes::Bytes;
use offload_protocol::Chunk;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use parquet::basic::{Compression, Encoding};
use parquet::file::properties::{WriterProperties, WriterVersion};

use super::hybrid::{Positions, pick};
use super::{Decoder, Leaf, StoredField};
use crate::conform::without_codes;
use crate::footer::Footer;
use crate::paged::ChunkBytes;

const ROWS: usize = 700;

/// SplitMix64, so that every run sees the same files.
struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        mixed ^ mixed >> 31
    }

    fn below(&mut self, end: usize) -> usize {
        (self.next() % end as u64) as usize
    }

    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// All, none, few or many set; scattered or in runs.
    fn bits(&mut self, count: usize) -> BooleanBuffer {
        let (percent, run) = (self.one_of(&[100, 100, 97, 50, 20, 2, 0]), self.one_of(&[1, 1, 90]));
        let runs: Vec<_> = (0..=count / run).map(|_| self.below(100) < percent).collect();
        BooleanBuffer::collect_bool(count, |row| runs[row / run])
    }

    fn nulls(&mut self, count: usize) -> Option<NullBuffer> {
        (self.below(4) > 0).then(|| self.bits(count).into())
    }

    fn values(&mut self, kind: &DataType, count: usize) -> ArrayRef {
        let (distinct, run) = (self.one_of(&[1, 3, 40, 1000]), self.one_of(&[1, 1, 30]));
        let words: ArrayRef = match kind {
            DataType::Utf8 | DataType::Binary => {
                let (longest, letter) = (self.one_of(&[2, 16, 32, 90]), self.one_of(&["x", "é"]));
                let word = |n| {
                    format!("{n}{letter}")
                        .repeat(9)
                        .chars()
                        .take(self.below(longest))
                        .collect::<String>()
                };
                Arc::new(StringArray::from_iter_values((0..distinct).map(word)))
            }
            DataType::Boolean => {
                Arc::new(BooleanArray::new((0..distinct).map(|n| n % 2 == 0).collect(), None))
            }
            DataType::Decimal128(digits, _) => {
                let word = |_| self.next() as i64 as i128 % 10i128.pow((*digits).into());
                Arc::new(
                    Decimal128Array::from_iter_values((0..distinct).map(word))
                        .with_data_type(kind.clone()),
                )
            }
            _ => {
                let bytes: Vec<u64> = (0..distinct).map(|_| self.next()).collect();
                let data = new_empty_array(kind).into_data().into_builder().len(distinct);
                make_array(data.buffers(vec![bytes.into()]).build().unwrap())
            }
        };
        let runs: Vec<_> = (0..=count / run).map(|_| self.below(distinct) as u32).collect();
        let codes =
            UInt32Array::new((0..count).map(|row| runs[row / run]).collect(), self.nulls(count));
        take(&cast(&words, kind).unwrap(), &codes, None).unwrap()
    }

    /// `nesting` has a letter for each struct, list or map around the values.
    fn column(&mut self, nesting: &str, kind: &DataType, count: usize) -> ArrayRef {
        let Some((outer, inner)) = nesting.split_at_checked(1) else {
            return self.values(kind, count);
        };
        let nulls = self.nulls(count);
        if outer == "s" {
            let arrays = vec![self.column(inner, kind, count), self.values(kind, count)];
            let fields = vec![field_of("a", &arrays[0]), field_of("b", &arrays[1])];
            return Arc::new(StructArray::new(fields.into(), arrays, nulls));
        }
        let offsets = OffsetBuffer::<i32>::from_lengths((0..count).map(|_| self.below(3)));
        let values = self.column(inner, kind, offsets[count] as usize);
        if outer == "l" {
            return Arc::new(ListArray::new(
                field_of("element", &values).into(),
                offsets,
                values,
                nulls,
            ));
        }
        let keys: ArrayRef = Arc::new(Int32Array::from_iter_values(0..offsets[count]));
        let fields = vec![field_of("key", &keys), field_of("value", &values)];
        let entries = StructArray::new(fields.into(), vec![keys, values], None);
        let field = Field::new("entries", entries.data_type().clone(), false);
        Arc::new(MapArray::new(field.into(), offsets, entries, nulls, false))
    }
}

fn field_of(name: &str, array: &ArrayRef) -> Field {
    Field::new(name, array.data_type().clone(), array.nulls().is_some())
}

/// Each type, with the encodings that suit it besides plain and dictionary.
fn types() -> Vec<(DataType, &'static [Encoding])> {
    use DataType::*;
    use Encoding::*;
    let integers = [Int8, UInt8, Int16, UInt16, Int32, UInt32, Int64, UInt64, Date32];
    let others = [Time64(TimeUnit::Microsecond), Timestamp(TimeUnit::Millisecond, None)];
    let integers = integers.into_iter().chain(others).chain([Decimal128(7, 2), Decimal128(15, 2)]);
    let mut all: Vec<(_, &[_])> = vec![(Boolean, &[RLE])];
    all.extend(integers.map(|kind| (kind, &[DELTA_BINARY_PACKED, BYTE_STREAM_SPLIT][..])));
    all.extend([Float16, Float32, Float64].map(|kind| (kind, &[BYTE_STREAM_SPLIT][..])));
    all.extend([Utf8, Binary].map(|kind| (kind, &[DELTA_BYTE_ARRAY, DELTA_LENGTH_BYTE_ARRAY][..])));
    let fixed = [FixedSizeBinary(5), Decimal128(30, 4)];
    all.extend(fixed.map(|kind| (kind, &[DELTA_BYTE_ARRAY, BYTE_STREAM_SPLIT][..])));
    all
}

/// With no `encoding`, the column has a dictionary, which may overflow into plain pages.
fn write(column: &ArrayRef, encoding: Option<Encoding>, random: &mut Random) -> Bytes {
    let zstd = Compression::ZSTD(Default::default());
    let version = match encoding {
        // Version 2 would fall back from a dictionary to delta encodings, and seldom get here.
        None if random.below(3) > 0 => WriterVersion::PARQUET_1_0,
        _ => random.one_of(&[WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0]),
    };
    let page_rows = random.one_of(&[13, 100, 10_000]);
    let mut properties = WriterProperties::builder()
        .set_writer_version(version)
        .set_compression(random.one_of(&[Compression::UNCOMPRESSED, Compression::SNAPPY, zstd]))
        .set_write_batch_size(page_rows)
        .set_data_page_row_count_limit(page_rows)
        .set_dictionary_page_size_limit(random.one_of(&[200, 1 << 20]));
    let batch =
        RecordBatch::try_from_iter_with_nullable([("c", column.clone(), column.nulls().is_some())])
            .unwrap();
    if let Some(encoding) = encoding {
        let schema = parquet::arrow::ArrowSchemaConverter::new().convert(&batch.schema()).unwrap();
        for leaf in schema.columns().iter().filter(|leaf| leaf.name() != "key") {
            properties = properties
                .set_column_dictionary_enabled(leaf.path().clone(), false)
                .set_column_encoding(leaf.path().clone(), encoding);
        }
    }
    let mut writer =
        ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties.build())).unwrap();
    writer.write(&batch).unwrap();
    writer.into_inner().unwrap().into()
}

/// Compare one selection of a file's rows, and name the decoder that read them.
fn compare(file: &Bytes, random: &mut Random, case: &str) -> Option<&'static str> {
    let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
    let reader = ParquetRecordBatchReaderBuilder::try_new_with_options(file.clone(), options);
    let all = reader.unwrap().with_batch_size(ROWS).build().unwrap().next().unwrap().unwrap();
    let end_row = random.one_of(&[ROWS, ROWS, 333]);
    let selection = random.bits(end_row);
    let expected = filter(all.column(0), &BooleanArray::new(selection.clone(), None)).unwrap();
    if expected.is_empty() {
        return None;
    }

    let (body, length) = file[..file.len() - 4].split_last_chunk().unwrap();
    let footer = Footer::parse(&body[body.len() - u32::from_le_bytes(*length) as usize..]).unwrap();
    let target = Some(expected.data_type()).filter(|kind| !kind.is_nested());
    let leaf = |leaf| {
        let chunk = Chunk { leaf: leaf as u32, ..footer.chunk(0, leaf).unwrap() };
        let bytes = file.slice(chunk.offset as usize..(chunk.offset + chunk.length) as usize);
        Leaf { chunk, bytes: ChunkBytes::Whole(bytes), target }
    };
    let leaves: Vec<_> = (0..footer.schema().num_columns()).map(leaf).collect();
    let stored = StoredField::all_of(footer.schema()).unwrap();
    let (batch_rows, takes_codes) = (random.one_of(&[7, 64, 200, 1000]), random.below(2) == 0);
    let mut decoder =
        Decoder::open(&stored[0], &leaves, &selection, batch_rows, takes_codes).unwrap();
    let read = |start| {
        let batch = decoder.read(batch_rows.min(expected.len() - start)).expect(case);
        batch.to_data().validate_full().expect(case);
        without_codes(batch).unwrap()
    };
    let batches: Vec<_> = (0..expected.len()).step_by(batch_rows).map(read).collect();
    let found = concat(&batches.iter().map(AsRef::as_ref).collect::<Vec<_>>()).unwrap();
    assert_eq!(&found, &expected, "{case}");
    Some(match decoder {
        Decoder::Numbers(_) => "numbers",
        Decoder::Strings(_) => "strings",
        Decoder::Any(_) => "arrow-rs",
    })
}

#[test]
fn selected_rows_are_those_that_arrow_reads() {
    let (mut random, mut decoders) = (Random(1), Vec::new());
    for (kind, encodings) in types() {
        for nesting in ["", "s", "ss", "l", "ll", "sl", "ls", "m", "sml"] {
            let own =
                [None, None, Some(Encoding::PLAIN)].repeat(if nesting.is_empty() { 20 } else { 1 });
            for encoding in own.into_iter().chain(encodings.iter().copied().map(Some)) {
                let case = format!("{kind} in {nesting:?} as {encoding:?}, from {}", random.0);
                let file = write(&random.column(nesting, &kind, ROWS), encoding, &mut random);
                decoders.extend((0..3).filter_map(|_| compare(&file, &mut random, &case)));
            }
        }
    }
    for name in ["numbers", "strings", "arrow-rs"] {
        assert!(decoders.iter().filter(|&&used| used == name).count() > 200, "{name}");
    }
}

#[test]
fn packed_runs_of_every_width() {
    let mut random = Random(2);
    for width in 1..=32usize {
        let values: Vec<u32> = (0..400).map(|_| (random.next() >> (64 - width)) as u32).collect();
        let bit = |at: usize| values[at / width] >> (at % width) & 1 == 1;
        let packed = BooleanBuffer::collect_bool(400 * width, bit);
        let data = [&[50 << 1 | 1], &packed.values()[..50 * width]].concat();
        for step in [1, 2, 21] {
            let positions = Positions::Listed((0..400).step_by(step).collect());
            let expected: Vec<_> = values.iter().copied().step_by(step).collect();
            assert_eq!(pick(&data, width as u8, &positions).unwrap(), expected);
        }
        assert_eq!(pick(&data, width as u8, &Positions::First(397)).unwrap(), values[..397]);
        assert!(pick(&data[..data.len() - 1], width as u8, &Positions::First(400)).is_err());
    }
}
