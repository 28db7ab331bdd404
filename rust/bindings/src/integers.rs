//! Tokens and hashes from lists, other sequences and buffers.

use kvconductor_core::{ContentHash, Shape};
use pyo3::buffer::{Element, ElementType, PyUntypedBuffer};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyString};

use crate::errors::{argument, invalid};

/// Converts the bits of each integer with `convert`.
pub fn read<T: Copy>(field: &str, values: &Bound<PyAny>, convert: impl Fn(u64) -> T) -> PyResult<Vec<T>> {
    if let Ok(list) = values.cast::<PyList>() {
        return from_list(field, list, convert);
    }
    let wrong = || invalid(field, "expected a sequence of integers, or a flat buffer of them");
    if values.is_instance_of::<PyString>() {
        return Err(wrong());
    }
    if let Ok(buffer) = PyUntypedBuffer::get(values) {
        let is_big_endian = matches!(buffer.format().to_bytes().first(), Some(b'>' | b'!'));
        let py = values.py();
        let read = match ElementType::from_format(buffer.format()) {
            _ if buffer.dimensions() != 1 => return Err(wrong()),
            _ if is_big_endian => None,
            ElementType::SignedInteger { bytes: 4 } => {
                from_buffer(py, &buffer, |value: i32| convert(value as u64))
            }
            ElementType::UnsignedInteger { bytes: 4 } => {
                from_buffer(py, &buffer, |value: u32| convert(value.into()))
            }
            ElementType::SignedInteger { bytes: 8 } => {
                from_buffer(py, &buffer, |value: i64| convert(value as u64))
            }
            ElementType::UnsignedInteger { bytes: 8 } => from_buffer(py, &buffer, &convert),
            ElementType::UnsignedInteger { bytes: 2 } => {
                from_buffer(py, &buffer, |value: u16| convert(value.into()))
            }
            _ => None,
        };
        if let Some(read) = read {
            return Ok(read);
        }
    }
    let list = values
        .cast::<pyo3::types::PySequence>()
        .map(|_| values.clone())
        .or_else(|_| values.call_method0("tolist"));
    let list = values.py().get_type::<PyList>().call1((list.map_err(|_| wrong())?,)).map_err(|_| wrong())?;
    from_list(field, list.cast()?, convert)
}

fn from_buffer<E: Element, T>(
    py: Python,
    buffer: &PyUntypedBuffer,
    convert: impl Fn(E) -> T,
) -> Option<Vec<T>> {
    let buffer = buffer.as_typed::<E>().ok()?;
    let Some(items) = buffer.as_slice_ptr() else {
        return Some(buffer.to_vec(py).ok()?.into_iter().map(convert).collect());
    };
    // SAFETY: the buffer is contiguous, aligned, and exported while it is read. Like any C extension we
    // rely on the caller not to write to it from another thread meanwhile.
    Some(unsafe { items.as_ref() }.iter().map(|&item| convert(item)).collect())
}

/// Borrows each item and makes no object, since this loop is most of a query's time.
fn from_list<T: Copy>(field: &str, list: &Bound<PyList>, convert: impl Fn(u64) -> T) -> PyResult<Vec<T>> {
    let mut values = vec![convert(0); list.len()];
    for (index, value) in values.iter_mut().enumerate() {
        // SAFETY: the GIL is held, and the index is checked by the call. `PyLong_AsSsize_t` refuses anything
        // but an `int` without calling `__index__`, so no Python code runs while the item is borrowed.
        let small = unsafe {
            let item = ffi::PyList_GetItem(list.as_ptr(), index.cast_signed());
            if item.is_null() { -1 } else { ffi::PyLong_AsSsize_t(item) }
        };
        *value = convert(if small == -1 { unusual_item(field, list, index)? } else { small as u64 });
    }
    Ok(values)
}

/// -1 itself, an integer beyond 63 bits, one of NumPy's, or no integer at all.
#[cold]
fn unusual_item(field: &str, list: &Bound<PyList>, index: usize) -> PyResult<u64> {
    drop(PyErr::take(list.py()));
    let item = list.get_item(index)?;
    let bits = item.extract::<u64>().or_else(|_| item.extract().map(i64::cast_unsigned));
    bits.map_err(|_| invalid(&format!("{field}[{index}]"), "expected a 64-bit integer"))
}

pub fn tokens(values: &Bound<PyAny>) -> PyResult<Vec<u32>> {
    read("token_ids", values, |bits| bits as u32)
}

pub fn hashes(values: &Bound<PyAny>) -> PyResult<Vec<ContentHash>> {
    read("block_hashes", values, ContentHash)
}

#[pyfunction]
pub fn block_hashes(py: Python, token_ids: &Bound<PyAny>, block_size: &Bound<PyAny>) -> PyResult<Vec<u64>> {
    let block_size: std::num::NonZeroU32 = argument("block_size", block_size)?;
    let tokens = tokens(token_ids)?;
    Ok(py.detach(|| Shape::plain(block_size.get()).hashes(&tokens).map(|hash| hash.0).collect()))
}

#[pyfunction]
pub fn pack_tokens<'py>(token_ids: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
    let words = read("token_ids", token_ids, |bits| (bits as u32).to_le_bytes())?;
    Ok(PyBytes::new(token_ids.py(), words.as_flattened()))
}

#[pyfunction]
pub fn pack_hashes<'py>(block_hashes: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
    let words = read("block_hashes", block_hashes, u64::to_le_bytes)?;
    Ok(PyBytes::new(block_hashes.py(), words.as_flattened()))
}
