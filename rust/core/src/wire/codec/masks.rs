//! Which of 64 bytes pass a test, found sixteen at a time.

use wide::u8x16;

#[inline]
pub fn passing(chunk: &[u8], test: impl Fn(u8x16) -> u8x16) -> u64 {
    let parts = chunk.as_chunks().0.iter().map(|&part| test(u8x16::from_array(part)).to_bitmask());
    parts.enumerate().fold(0, |mask, (at, part)| mask | u64::from(part) << (16 * at))
}

#[inline]
pub fn equal_to(chunk: &[u8], byte: u8) -> u64 {
    passing(chunk, |bytes| bytes.simd_eq(u8x16::splat(byte)))
}
