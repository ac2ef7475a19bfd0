//! Two allocators, because neither suits both kinds of scan.
//!
//! Collecting a large table spends a third of its time in page faults unless it gets huge pages,
//! which mimalloc asks for. But mimalloc holds on to some 200 MB more than a stream has in use.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use libmimalloc_sys::mi_is_in_heap_region;
use mimalloc::MiMalloc;
use pyo3::prelude::*;

/// With more than this in use, the consumer of a stream is collecting it.
const MAX_SYSTEM_BYTES: usize = 128 << 20;
/// Smaller blocks are not worth the count.
const MIN_COUNTED_BYTES: usize = 32 << 10;

static SYSTEM_BYTES: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static WANTS_HUGE_PAGES: Cell<bool> = const { Cell::new(false) };
}

#[pyfunction]
pub fn use_huge_pages_in_thread() {
    WANTS_HUGE_PAGES.set(true);
}

#[global_allocator]
static ALLOCATOR: ByUse = ByUse;

struct ByUse;

fn for_new(size: usize) -> &'static dyn GlobalAlloc {
    if WANTS_HUGE_PAGES.get() || SYSTEM_BYTES.load(Relaxed) > MAX_SYSTEM_BYTES {
        return &MiMalloc;
    }
    recount(0, size);
    &System
}

/// The owner of a block that is about to change its size.
fn for_old(block: *mut u8, size: usize, new_size: usize) -> &'static dyn GlobalAlloc {
    // SAFETY: this takes any pointer, and does not follow it.
    if unsafe { mi_is_in_heap_region(block.cast()) } {
        return &MiMalloc;
    }
    recount(size, new_size);
    &System
}

fn recount(size: usize, new_size: usize) {
    let counted = |size| if size < MIN_COUNTED_BYTES { 0 } else { size };
    if counted(size) != counted(new_size) {
        SYSTEM_BYTES.fetch_add(counted(new_size).wrapping_sub(counted(size)), Relaxed);
    }
}

// SAFETY: each block goes back to the allocator that made it, under the caller's own contract.
unsafe impl GlobalAlloc for ByUse {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        unsafe { for_new(layout.size()).alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        unsafe { for_new(layout.size()).alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        unsafe { for_old(block, layout.size(), size).realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        unsafe { for_old(block, layout.size(), 0).dealloc(block, layout) }
    }
}
