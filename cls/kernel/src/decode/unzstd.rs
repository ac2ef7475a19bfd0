//! Decompresses zstd pages with one context for each thread. arrow-rs makes one for each chunk,
//! which queries the processor: in a virtual machine that costs more than a small chunk does.

use std::cell::RefCell;

use bytes::Bytes;
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::{ParquetError, Result};
use zstd::zstd_safe::{self, DCtx, InBuffer, OutBuffer, ResetDirective};

use super::hybrid::truncated;

/// A page header cannot describe more.
const MAX_PAGE_BYTES: usize = i32::MAX as usize;

thread_local! {
    static CONTEXT: RefCell<DCtx<'static>> = RefCell::new(DCtx::create());
}

/// Wraps a reader that leaves its pages as they are stored.
pub struct ZstdPages<R>(pub R);

impl<R: PageReader> PageReader for ZstdPages<R> {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        let mut page = self.0.get_next_page()?;
        match &mut page {
            Some(Page::DataPage { buf, .. } | Page::DictionaryPage { buf, .. }) => {
                *buf = decompress(buf, 0)?
            }
            Some(Page::DataPageV2 {
                buf,
                def_levels_byte_len,
                rep_levels_byte_len,
                is_compressed: true,
                ..
            }) => {
                let levels = *def_levels_byte_len as usize + *rep_levels_byte_len as usize;
                *buf = decompress(buf, levels)?
            }
            _ => {}
        }
        Ok(page)
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        self.0.peek_next_page()
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.0.skip_next_page()
    }

    fn at_record_boundary(&mut self) -> Result<bool> {
        self.0.at_record_boundary()
    }
}

impl<R: PageReader> Iterator for ZstdPages<R> {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}

/// The first `plain_bytes` are not compressed. The rest is any number of frames.
fn decompress(stored: &[u8], plain_bytes: usize) -> Result<Bytes> {
    let (plain, frames) = stored.split_at_checked(plain_bytes).ok_or_else(truncated)?;
    let stated = zstd_safe::get_frame_content_size(frames).ok().flatten();
    let likely = stated.map_or(4 * frames.len(), |size| size as usize).min(MAX_PAGE_BYTES);
    let mut page = Vec::with_capacity(plain.len() + likely);
    page.extend_from_slice(plain);
    let failed = |code| ParquetError::General(zstd_safe::get_error_name(code).to_owned());
    CONTEXT.with_borrow_mut(|context| {
        context.reset(ResetDirective::SessionOnly).map_err(failed)?;
        let (mut input, mut in_frame) = (InBuffer::around(frames), false);
        while in_frame || input.pos < frames.len() {
            let filled = page.len();
            if filled == page.capacity() && filled < MAX_PAGE_BYTES {
                page.reserve(1);
            }
            let consumed = input.pos;
            let mut output = OutBuffer::around_pos(&mut page, filled);
            in_frame = context.decompress_stream(&mut output, &mut input).map_err(failed)? > 0;
            if in_frame && (input.pos, page.len()) == (consumed, filled) {
                return Err(truncated());
            }
        }
        Ok(page.into())
    })
}

#[cfg(test)]
mod tests {
    use super::decompress;

    #[test]
    fn frames_of_any_form() {
        let text = b"abcdefgh".repeat(50_000);
        let sized = zstd::bulk::compress(&text, 1).unwrap();
        let streamed = zstd::encode_all(&text[..], 1).unwrap();
        assert_eq!(decompress(&sized, 0).unwrap(), text);
        assert_eq!(decompress(&streamed, 0).unwrap(), text);
        let several = [b"xy", &sized[..], &streamed[..]].concat();
        assert_eq!(decompress(&several, 2).unwrap(), [b"xy", &text[..], &text[..]].concat());
        assert_eq!(decompress(b"xy", 2).unwrap(), b"xy"[..]);
        for frame in [&sized, &streamed] {
            assert!(decompress(&frame[..frame.len() - 1], 0).is_err());
        }
        assert!(decompress(b"no frame at all", 0).is_err());
        assert_eq!(decompress(&sized, 0).unwrap(), text);
    }
}
