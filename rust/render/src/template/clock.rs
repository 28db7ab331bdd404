//! transformers' `strftime_now`.

use std::ffi::CString;
use std::mem::MaybeUninit;

use minijinja::{State, Value};

use super::python::{Outcome, unsupported};

/// The variable that holds the time. No template can spell it.
pub const NOW: &str = "the time";

/// Python leaves the formatting to the C library too.
pub fn strftime_now(state: &State, format: &str) -> Outcome {
    let unusual = || unsupported("an unusual date format");
    // Python fills these in itself.
    if ["%f", "%z", "%Z", "%:"].iter().any(|code| format.contains(code)) {
        return Err(unusual());
    }
    let format = CString::new(format).map_err(|_| unusual())?;
    let now = state.lookup(NOW).and_then(|now| now.as_i64()).ok_or_else(unusual)?;
    let mut time = MaybeUninit::uninit();
    let mut text = [0_u8; 1024];
    // SAFETY: `time` is read only once `localtime_r` has filled it, and `strftime` is given the size of `text`.
    let length = unsafe {
        if libc::localtime_r(&raw const now, time.as_mut_ptr()).is_null() {
            return Err(unusual());
        }
        libc::strftime(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), time.as_ptr())
    };
    str::from_utf8(&text[..length]).ok().filter(|text| !text.is_empty()).map(Value::from).ok_or_else(unusual)
}
