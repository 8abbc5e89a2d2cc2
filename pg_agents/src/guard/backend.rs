//! Reading the backend's own state, strings and lists.

use std::ffi::{CStr, c_char};

use pgrx::pg_sys::{self, Node};

/// False while another role's rights are in force.
pub fn runs_as_agent() -> bool {
    // SAFETY: it reads one of the backend's variables.
    !unsafe { pg_sys::InLocalUserIdChange() }
}

/// # Safety
/// `pointer` must be null, which reads as empty, or a C string that outlives the result.
pub unsafe fn text<'a>(pointer: *const c_char) -> std::borrow::Cow<'a, str> {
    // SAFETY: by this function's contract.
    if pointer.is_null() { "".into() } else { unsafe { CStr::from_ptr(pointer) }.to_string_lossy() }
}

/// # Safety
/// `list` must be a list of nodes, or null for an empty one.
pub unsafe fn nodes(list: *mut pg_sys::List) -> Vec<*mut Node> {
    // SAFETY: a list has `length` cells.
    unsafe {
        let Some(list) = list.as_ref() else { return Vec::new() };
        let cells = std::slice::from_raw_parts(list.elements, list.length as usize);
        cells.iter().map(|cell| cell.ptr_value.cast()).collect()
    }
}
