//! The bytes of a row object: its header, its index entries and its slots.

use std::ops::Range;

use offload_protocol::rows::{Header, HeaderRef, RecordRef, Refusal};
use planus::{Builder, ReadAsRoot};

use crate::graves::GRAVE_BYTES;
use crate::{MAX_OBJECT_BYTES, OLDEST_VERSION, Result, VERSION, hash_key};

pub const HEADER_BYTES: usize = 128;
pub const ENTRY_BYTES: usize = 12;
const MAGIC: &[u8; 4] = b"LORO";
const FEWEST_ENTRIES: usize = 256;

#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub key: &'a [u8],
    pub epoch: u64,
    /// `None` in a tombstone.
    pub values: Option<&'a [u8]>,
    /// 0 in a record of version 1; see [`Record::written`].
    pub written_millis: u64,
    pub sequence: Option<i64>,
}

impl<'a> Record<'a> {
    pub fn of(table: RecordRef<'a>) -> planus::Result<Self> {
        let values = if table.tombstone()? { None } else { Some(table.values()?) };
        let (written_millis, sequence) = (table.written_millis()?, table.sequence()?);
        Ok(Self { key: table.key()?, epoch: table.epoch()?, values, written_millis, sequence })
    }

    /// When the record counts as written, or 0 while its object is of version 1.
    pub fn written(&self, header: &Header) -> u64 {
        match self.written_millis {
            0 => u64::from(header.migrated_seconds) * 1000,
            millis => millis,
        }
    }

    pub fn decode(bytes: &'a [u8]) -> Result<Self> {
        Ok(RecordRef::read_as_root(bytes).and_then(Self::of).or(Err(Refusal::Damaged))?)
    }

    pub fn build(&self, builder: &mut Builder) -> planus::Offset<offload_protocol::rows::Record> {
        let (tombstone, values) = (self.values.is_none(), self.values.unwrap_or_default());
        offload_protocol::rows::Record::create(
            builder,
            self.key,
            self.epoch,
            tombstone,
            values,
            self.written_millis,
            self.sequence,
        )
    }

    /// The start of a slot: the record after its length.
    pub fn encode(&self, builder: &mut Builder) -> Vec<u8> {
        builder.clear();
        let table = self.build(builder);
        with_length(builder.finish(table, None))
    }
}

/// Slack lets most changes to a row stay in its slot.
pub fn capacity_for(record_bytes: usize) -> usize {
    (record_bytes + record_bytes / 8 + 16).next_multiple_of(8)
}

#[derive(Clone, Copy)]
pub struct Entry {
    pub hash: u32,
    pub offset: usize,
    pub capacity: usize,
}

impl Entry {
    /// `None` for a free entry.
    pub fn decode(bytes: &[u8; ENTRY_BYTES], header: &Header) -> Result<Option<Self>> {
        let word = |at: usize| u32::from_le_bytes([0, 1, 2, 3].map(|byte| bytes[4 * at + byte]));
        let entry = Self { hash: word(0), offset: word(1) as usize, capacity: word(2) as usize };
        if entry.offset == 0 {
            return Ok(None);
        }
        if entry.offset < graves_of(header).end
            || entry.offset + entry.capacity > header.end as usize
        {
            return Err(Refusal::Damaged.into());
        }
        Ok(Some(entry))
    }

    pub fn encode(&self) -> [[u8; 4]; 3] {
        [self.hash, self.offset as u32, self.capacity as u32].map(u32::to_le_bytes)
    }
}

pub fn entry_offset(position: usize) -> usize {
    HEADER_BYTES + position * ENTRY_BYTES
}

/// The bytes between the index and the slots.
pub fn graves_of(header: &Header) -> Range<usize> {
    let start = entry_offset(header.index_entries as usize);
    start..start + header.graves as usize * GRAVE_BYTES
}

/// The positions in the index at which to look for a hash, in order.
pub fn probes(hash: u32, index_entries: u32) -> impl Iterator<Item = usize> {
    (0..index_entries).map(move |step| (hash.wrapping_add(step) & (index_entries - 1)) as usize)
}

pub fn is_crowded(records: usize, index_entries: usize) -> bool {
    4 * records > 3 * index_entries
}

pub fn decode_header(object: &[u8]) -> Result<Header> {
    let area = object.get(..HEADER_BYTES).and_then(|area| area.strip_prefix(MAGIC));
    let table = area.and_then(after_length).ok_or(Refusal::Damaged)?;
    let table = HeaderRef::read_as_root(table).or(Err(Refusal::Damaged))?;
    if !(OLDEST_VERSION..=VERSION).contains(&table.version().or(Err(Refusal::Damaged))?) {
        return Err(Refusal::WrongVersion.into());
    }
    let header = Header::try_from(table).or(Err(Refusal::Damaged))?;
    let sound = header.index_entries.is_power_of_two()
        && header.records <= header.index_entries
        && header.dead_bytes <= header.end
        && (graves_of(&header).end..=MAX_OBJECT_BYTES).contains(&(header.end as usize));
    if sound { Ok(header) } else { Err(Refusal::Damaged.into()) }
}

pub fn encode_header(header: &Header) -> Vec<u8> {
    let mut area = [MAGIC, &with_length(Builder::new().finish(header, None))[..]].concat();
    area.resize(HEADER_BYTES, 0);
    area
}

/// The header and the records of a whole object, in the order of their slots.
pub fn decode_object(object: &[u8]) -> Result<(Header, Vec<Record<'_>>)> {
    let header = decode_header(object)?;
    let object = object.get(..header.end as usize).ok_or(Refusal::Damaged)?;
    let index = &object[HEADER_BYTES..entry_offset(header.index_entries as usize)];
    let entries = index.as_chunks().0.iter().map(|bytes| Entry::decode(bytes, &header));
    let mut entries: Vec<_> = entries.filter_map(Result::transpose).collect::<Result<_>>()?;
    entries.sort_unstable_by_key(|entry| entry.offset);
    if entries.len() != header.records as usize
        || entries.windows(2).any(|pair| pair[0].offset + pair[0].capacity > pair[1].offset)
    {
        return Err(Refusal::Damaged.into());
    }
    let records = entries.iter().map(|entry| {
        let slot = &object[entry.offset..entry.offset + entry.capacity];
        Record::decode(after_length(slot).ok_or(Refusal::Damaged)?)
    });
    Ok((header, records.collect::<Result<_>>()?))
}

/// A whole object with no dead space, the epochs of `like`, and an index with room for `more`.
pub fn encode_object(
    like: &Header,
    records: &[Record],
    graves: &[u8],
    more: usize,
) -> Result<Vec<u8>> {
    let mut index_entries = FEWEST_ENTRIES;
    while is_crowded(records.len() + more, index_entries) {
        index_entries *= 2;
    }
    if entry_offset(index_entries) + graves.len() > MAX_OBJECT_BYTES {
        return Err(Refusal::Full.into());
    }
    let mut object = vec![0; entry_offset(index_entries)];
    object.extend_from_slice(graves);
    let mut taken = vec![false; index_entries];
    // Keys chosen to collide would otherwise cost the square of their number.
    let mut probes_left = 32 * index_entries;
    let mut builder = Builder::new();
    for record in records {
        let bytes = record.encode(&mut builder);
        let (hash, offset) = (hash_key(record.key) as u32, object.len());
        let entry = Entry { hash, offset, capacity: capacity_for(bytes.len()) };
        if offset + entry.capacity > MAX_OBJECT_BYTES {
            return Err(Refusal::Full.into());
        }
        let mut positions = probes(hash, index_entries as u32).take(probes_left).enumerate();
        let (steps, position) = positions.find(|&(_, at)| !taken[at]).ok_or(Refusal::Full)?;
        (taken[position], probes_left) = (true, probes_left - steps);
        object[entry_offset(position)..][..ENTRY_BYTES]
            .copy_from_slice(entry.encode().as_flattened());
        object.extend_from_slice(&bytes);
        object.resize(offset + entry.capacity, 0);
    }
    let header = Header {
        version: VERSION,
        index_entries: index_entries as u32,
        records: records.len() as u32,
        end: object.len() as u32,
        dead_bytes: 0,
        graves: (graves.len() / GRAVE_BYTES) as u32,
        ..*like
    };
    object[..HEADER_BYTES].copy_from_slice(&encode_header(&header));
    Ok(object)
}

fn with_length(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_le_bytes(), bytes].concat()
}

pub fn after_length(bytes: &[u8]) -> Option<&[u8]> {
    let (length, rest) = bytes.split_first_chunk()?;
    rest.get(..u32::from_le_bytes(*length) as usize)
}
