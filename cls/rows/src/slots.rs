//! Finds and stores records in an open object, touching as little of it as will do.

use std::cmp::Ordering;

use offload_protocol::rows::Header;
use planus::Builder;

use crate::graves::{GRAVE_BYTES, Grave};
use crate::layout::{self, ENTRY_BYTES, Entry, Record, entry_offset};
use crate::pages::Pages;
use crate::{MAX_OBJECT_BYTES, Object, Refusal, Result, hash_key};

/// A compaction must leave this much room, or each further write would need another.
const SPARE_BYTES: usize = MAX_OBJECT_BYTES / 16;
const TOLERATED_DEAD_BYTES: u32 = 64 << 10;
/// From this many records on, reading the whole index beats reading its pages one by one.
const MANY_RECORDS: usize = 8;

pub struct Slots<'a> {
    pub header: Header,
    stored_header: Header,
    pages: Pages<'a>,
    builder: Builder,
}

/// A key's place in the index, and what is stored there unless the place is free.
pub struct Place {
    position: usize,
    hash: u32,
    stored: Option<(Entry, Vec<u8>)>,
}

impl Place {
    pub fn record(&self) -> Result<Option<Record<'_>>> {
        self.stored.as_ref().map(|(_, bytes)| Record::decode(bytes)).transpose()
    }
}

impl<'a> Slots<'a> {
    pub fn open(object: &'a mut dyn Object) -> Result<Self> {
        let (mut pages, first) = Pages::open(object)?;
        let header = layout::decode_header(&first)?;
        pages.expect_size(header.end as usize)?;
        Ok(Self { stored_header: header.clone(), header, pages, builder: Builder::new() })
    }

    pub fn spend(&mut self, bytes: usize) -> Result<()> {
        self.pages.spend(bytes)
    }

    pub fn expect_records(&mut self, count: usize) -> Result<()> {
        if count < MANY_RECORDS {
            return Ok(());
        }
        self.pages.load(0..entry_offset(self.header.index_entries as usize))
    }

    pub fn find(&mut self, key: &[u8]) -> Result<Place> {
        let hash = hash_key(key) as u32;
        for position in layout::probes(hash, self.header.index_entries) {
            let bytes = self.read_array::<ENTRY_BYTES>(entry_offset(position))?;
            let Some(entry) = Entry::decode(&bytes, &self.header)? else {
                return Ok(Place { position, hash, stored: None });
            };
            if entry.hash == hash {
                let slot = self.pages.read(entry.offset..entry.offset + entry.capacity)?;
                let bytes = layout::after_length(&slot).ok_or(Refusal::Damaged)?;
                if Record::decode(bytes)?.key == key {
                    return Ok(Place { position, hash, stored: Some((entry, bytes.to_vec())) });
                }
            }
        }
        Err(Refusal::Damaged.into())
    }

    /// The sequence of the key's last flushed delete, if that is still kept.
    pub fn buried_sequence(&mut self, key: &[u8]) -> Result<Option<i64>> {
        let (start, hash) = (layout::graves_of(&self.header).start, Grave::hash_of(key));
        let (mut low, mut high) = (0, self.header.graves as usize);
        while low < high {
            let middle = (low + high) / 2;
            let grave = Grave::decode(&self.read_array(start + middle * GRAVE_BYTES)?);
            match grave.hash.cmp(&hash) {
                Ordering::Less => low = middle + 1,
                Ordering::Greater => high = middle,
                Ordering::Equal => return Ok(Some(grave.sequence)),
            }
        }
        Ok(None)
    }

    /// Store a record at its key's `place`. `more` may follow in the same call.
    pub fn store(&mut self, mut place: Place, record: Record, more: usize) -> Result<()> {
        let (key, mut bytes) = (record.key, record.encode(&mut self.builder));
        if self.header.pending_since_millis == 0 {
            self.header.pending_since_millis = record.written_millis;
        }
        if let Some((entry, _)) = place.stored.as_ref().filter(|(e, _)| bytes.len() <= e.capacity) {
            bytes.resize(entry.capacity, 0);
            return self.pages.write(entry.offset, &bytes);
        }
        let capacity = layout::capacity_for(bytes.len());
        let Header { records, index_entries, end, dead_bytes, .. } = self.header;
        if layout::is_crowded(records as usize + 1, index_entries as usize)
            || end as usize + capacity > MAX_OBJECT_BYTES
            || dead_bytes > TOLERATED_DEAD_BYTES.max(end / 2)
        {
            self.compact(1 + more, |_, records, graves| {
                records.retain(|record| record.key != key);
                graves.to_vec()
            })?;
            if self.header.end as usize + capacity + SPARE_BYTES > MAX_OBJECT_BYTES {
                return Err(Refusal::Full.into());
            }
            place = self.find(key)?;
        }
        match place.stored {
            Some((outgrown, _)) => self.header.dead_bytes += outgrown.capacity as u32,
            None => self.header.records += 1,
        }
        let entry = Entry { hash: place.hash, offset: self.header.end as usize, capacity };
        self.header.end += capacity as u32;
        bytes.resize(capacity, 0);
        self.pages.write(entry.offset, &bytes)?;
        self.pages.write(entry_offset(place.position), entry.encode().as_flattened())
    }

    /// Rewrite the object, with an index that has room for `more`. `edit` may change the header and
    /// drop records, and returns the graves, given those that there are.
    pub fn compact(
        &mut self,
        more: usize,
        edit: impl FnOnce(&mut Header, &mut Vec<Record>, &[u8]) -> Vec<u8>,
    ) -> Result<()> {
        self.write_header()?;
        let old = self.pages.read(0..self.header.end as usize)?;
        let (mut header, mut records) = layout::decode_object(&old)?;
        let graves = &old[layout::graves_of(&header)];
        let graves = edit(&mut header, &mut records, graves);
        let new = layout::encode_object(&header, &records, &graves, more)?;
        self.header = layout::decode_header(&new)?;
        self.stored_header = self.header.clone();
        self.pages.replace(&new)
    }

    pub fn commit(mut self) -> Result<()> {
        self.write_header()?;
        self.pages.commit(self.header.end as usize)
    }

    fn write_header(&mut self) -> Result<()> {
        if self.header != self.stored_header {
            self.pages.write(0, &layout::encode_header(&self.header))?;
        }
        Ok(())
    }

    fn read_array<const N: usize>(&mut self, offset: usize) -> Result<[u8; N]> {
        Ok(self.pages.read(offset..offset + N)?.try_into().or(Err(Refusal::Damaged))?)
    }
}
