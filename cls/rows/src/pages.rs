//! An object as one call sees it. A method cannot read its own writes, so they are gathered here,
//! and leave as whole pages, which BlueStore need not read before it overwrites them.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::{MAX_OBJECT_BYTES, NO_SUCH_OBJECT, Object, Refusal, Result};

const PAGE_BYTES: usize = 4096;
/// After this many small reads, one read of the whole object is the cheaper way on.
const MOST_SMALL_READS: usize = 32;
/// The bytes that one call may handle, which bounds its time whatever the input.
const BUDGET_BYTES: usize = 16 * MAX_OBJECT_BYTES;
const BYTES_PER_ACCESS: usize = 64;

struct Page {
    bytes: Vec<u8>,
    dirty: bool,
}

pub struct Pages<'a> {
    object: &'a mut dyn Object,
    pages: BTreeMap<usize, Page>,
    /// Where the stored bytes end, once that is known. Pages beyond start as zeros.
    stored_bytes: usize,
    replaced: bool,
    reads: usize,
    budget: usize,
}

impl<'a> Pages<'a> {
    /// Also returns the first page, or as much of it as the object has.
    pub fn open(object: &'a mut dyn Object) -> Result<(Self, Vec<u8>)> {
        let mut bytes = vec![0; PAGE_BYTES];
        let stored_bytes = object.read(0, &mut bytes)?.min(PAGE_BYTES);
        // To a method that may write, a missing object reads as an empty one.
        if stored_bytes == 0 {
            return Err(NO_SUCH_OBJECT);
        }
        let first = bytes[..stored_bytes].to_vec();
        let pages = BTreeMap::from([(0, Page { bytes, dirty: false })]);
        let budget = BUDGET_BYTES;
        Ok((Self { object, pages, stored_bytes, replaced: false, reads: 0, budget }, first))
    }

    /// Take the object's size from its header.
    pub fn expect_size(&mut self, size: usize) -> Result<()> {
        if self.stored_bytes < size.min(PAGE_BYTES) {
            return Err(Refusal::Damaged.into());
        }
        self.stored_bytes = size;
        Ok(())
    }

    pub fn spend(&mut self, bytes: usize) -> Result<()> {
        let left = self.budget.checked_sub(bytes + BYTES_PER_ACCESS);
        self.budget = left.ok_or(Refusal::Full)?;
        Ok(())
    }

    pub fn read(&mut self, range: Range<usize>) -> Result<Vec<u8>> {
        self.load(range.clone())?;
        let mut bytes = Vec::with_capacity(range.len());
        for (page, part) in self.parts(range) {
            bytes.extend_from_slice(&page.bytes[part]);
        }
        Ok(bytes)
    }

    pub fn write(&mut self, offset: usize, mut data: &[u8]) -> Result<()> {
        let range = offset..offset + data.len();
        self.load(range.clone())?;
        for (page, part) in self.parts(range) {
            let (now, later) = data.split_at(part.len());
            page.bytes[part].copy_from_slice(now);
            (page.dirty, data) = (true, later);
        }
        Ok(())
    }

    pub fn replace(&mut self, whole: &[u8]) -> Result<()> {
        self.pages.clear();
        (self.stored_bytes, self.replaced) = (0, true);
        self.write(0, whole)
    }

    /// Fetch, in at most one read, the pages of `range` that are not here yet.
    pub fn load(&mut self, range: Range<usize>) -> Result<()> {
        if range.end > MAX_OBJECT_BYTES {
            return Err(Refusal::Damaged.into());
        }
        self.spend(range.len())?;
        let mut missing = numbers(&range).filter(|number| !self.pages.contains_key(number));
        let Some(first) = missing.next() else { return Ok(()) };
        let mut span = first * PAGE_BYTES..(missing.next_back().unwrap_or(first) + 1) * PAGE_BYTES;
        self.reads += (span.start < self.stored_bytes) as usize;
        if span.start < self.stored_bytes && self.reads > MOST_SMALL_READS {
            span = 0..span.end.max(self.stored_bytes.next_multiple_of(PAGE_BYTES));
        }
        let mut bytes = vec![0; span.len()];
        let stored = self.stored_bytes.saturating_sub(span.start).min(span.len());
        if stored > 0 && self.object.read(span.start, &mut bytes[..stored])? != stored {
            return Err(Refusal::Damaged.into());
        }
        for (number, bytes) in numbers(&span).zip(bytes.chunks(PAGE_BYTES)) {
            let page = || Page { bytes: bytes.to_vec(), dirty: false };
            self.pages.entry(number).or_insert_with(page);
        }
        Ok(())
    }

    /// Hand the changed pages to the object, whose size is now `end`.
    pub fn commit(self, end: usize) -> Result<()> {
        if self.replaced {
            self.object.remove()?;
        }
        let mut dirty = self.pages.into_iter().filter(|(_, page)| page.dirty).peekable();
        while let Some((first, Page { bytes: mut run, .. })) = dirty.next() {
            let start = first * PAGE_BYTES;
            while let Some((_, page)) = dirty.next_if(|(n, _)| n * PAGE_BYTES == start + run.len())
            {
                run.extend_from_slice(&page.bytes);
            }
            run.truncate(end.saturating_sub(start));
            self.object.write(start, &run)?;
        }
        Ok(())
    }

    /// Each page of a loaded range, with the part of it that the range covers.
    fn parts(&mut self, range: Range<usize>) -> impl Iterator<Item = (&mut Page, Range<usize>)> {
        self.pages.range_mut(numbers(&range)).map(move |(number, page)| {
            let start = number * PAGE_BYTES;
            (page, range.start.saturating_sub(start)..(range.end - start).min(PAGE_BYTES))
        })
    }
}

fn numbers(range: &Range<usize>) -> Range<usize> {
    range.start / PAGE_BYTES..range.end.div_ceil(PAGE_BYTES)
}
