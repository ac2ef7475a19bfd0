//! What the OSD offers a method, through the shim, behind safe functions.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

unsafe extern "C" {
    fn offload_read(
        context: *mut c_void,
        offset: c_int,
        length: c_int,
        destination: *mut u8,
    ) -> c_int;
    fn offload_write(context: *mut c_void, offset: c_int, length: c_int, data: *const u8) -> c_int;
    fn offload_remove(context: *mut c_void) -> c_int;
    fn offload_output(context: *mut c_void, data: *const u8, length: usize) -> c_int;
    fn offload_log(message: *const c_char);
    safe fn offload_class_path() -> *const c_char;
}

/// A positive error number.
#[derive(Clone, Copy, Debug)]
pub struct Errno(pub c_int);

/// One call of a method on one object.
pub struct Context(*mut c_void);

/// Run `method` so that no panic reaches the OSD, and return the code that Ceph expects.
///
/// # Safety
/// `context` is the shim's, and `input` has `length` readable bytes.
pub unsafe fn run_method(
    context: *mut c_void,
    input: *const u8,
    length: usize,
    method: fn(&Context, &[u8]) -> Result<(), Errno>,
) -> c_int {
    let input = unsafe { std::slice::from_raw_parts(input, length) };
    match catch_unwind(AssertUnwindSafe(|| method(&Context(context), input))) {
        Ok(Ok(())) => 0,
        // After EAGAIN the OSD would send no reply at all.
        Ok(Err(Errno(libc::EAGAIN))) | Err(_) => -libc::EIO,
        Ok(Err(Errno(errno))) => -errno,
    }
}

impl Context {
    /// Fill `destination` from `offset` on, and return how much the object had.
    pub fn read(&self, offset: u32, destination: &mut [u8]) -> Result<usize, Errno> {
        // To Ceph, a length of zero means the whole object.
        if destination.is_empty() {
            return Ok(0);
        }
        let (offset, length) = (to_int(offset)?, to_int(destination.len())?);
        // SAFETY: the shim writes at most `length` bytes.
        checked(unsafe { offload_read(self.0, offset, length, destination.as_mut_ptr()) })
    }

    /// Takes effect only if the method succeeds.
    pub fn write(&self, offset: u32, data: &[u8]) -> Result<(), Errno> {
        let (offset, length) = (to_int(offset)?, to_int(data.len())?);
        // SAFETY: the shim only copies the slice.
        checked(unsafe { offload_write(self.0, offset, length, data.as_ptr()) }).map(drop)
    }

    pub fn remove(&self) -> Result<(), Errno> {
        // SAFETY: the context is the shim's own.
        checked(unsafe { offload_remove(self.0) }).map(drop)
    }

    /// Append to the method's output.
    pub fn output(&self, data: &[u8]) -> Result<(), Errno> {
        // SAFETY: the shim only copies the slice.
        checked(unsafe { offload_output(self.0, data.as_ptr(), data.len()) }).map(drop)
    }
}

pub fn log(message: &str) {
    let message = CString::new(message).unwrap_or_default();
    // SAFETY: the string outlives the call.
    unsafe { offload_log(message.as_ptr()) }
}

/// The path of a file in the folder that the class was loaded from.
pub fn beside_class(name: &str) -> PathBuf {
    // SAFETY: the loader keeps this string for as long as the class is loaded.
    let class = unsafe { CStr::from_ptr(offload_class_path()) };
    Path::new(OsStr::from_bytes(class.to_bytes())).with_file_name(name)
}

fn to_int(value: impl TryInto<c_int>) -> Result<c_int, Errno> {
    value.try_into().map_err(|_| Errno(libc::EINVAL))
}

fn checked(result: c_int) -> Result<usize, Errno> {
    usize::try_from(result).map_err(|_| Errno(-result))
}
