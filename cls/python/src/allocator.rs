//! Two allocators, because neither suits both kinds of scan.
//!
//! Collecting a large table spends a third of its time in page faults unless it gets huge pages,
//! which mimalloc asks for. But mimalloc holds on to some 200 MB more than a stream has in use.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use libmimalloc_sys::mi_is_in_heap_region;
use mimalloc::MiMalloc;
use pyo3::prelude::*;

thread_local! {
    static WANTS_HUGE_PAGES: Cell<bool> = const { Cell::new(false) };
}

#[pyfunction]
pub fn use_huge_pages_in_thread() {
    WANTS_HUGE_PAGES.set(true);
}

#[global_allocator]
static ALLOCATOR: ByThread = ByThread;

struct ByThread;

fn chosen() -> &'static dyn GlobalAlloc {
    if WANTS_HUGE_PAGES.get() { &MiMalloc } else { &System }
}

fn owner_of(block: *mut u8) -> &'static dyn GlobalAlloc {
    // SAFETY: this takes any pointer, and does not follow it.
    if unsafe { mi_is_in_heap_region(block.cast()) } { &MiMalloc } else { &System }
}

// SAFETY: each block goes back to the allocator that made it, under the caller's own contract.
unsafe impl GlobalAlloc for ByThread {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        unsafe { chosen().alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        unsafe { chosen().alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        unsafe { owner_of(block).realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        unsafe { owner_of(block).dealloc(block, layout) }
    }
}
