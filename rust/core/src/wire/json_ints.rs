//! JSON arrays of integers, at about a nanosecond each.
//!
//! Commas are found 64 bytes at a time, so the numbers between them convert independently of each other,
//! eight digits to a machine word. Whatever that does not fit goes to a plain parser.

use wide::u8x16;

use crate::bits;

const CHUNK: usize = 64;
/// After an unusual element more are likely, so this many are parsed plainly before the next try.
const PLAIN_STREAK: usize = 16;
const ZEROS: u64 = u64::from_ne_bytes([b'0'; 8]);

#[derive(Debug, PartialEq, Eq)]
pub enum Fault {
    NoArray,
    /// The element of this index is no integer of 64 bits, or nothing follows it properly.
    Element(usize),
    TooLong,
}

pub fn skip_space(json: &[u8], at: usize) -> usize {
    at + json[at..].iter().take_while(|byte| matches!(byte, b' ' | b'\n' | b'\r' | b'\t')).count()
}

/// Reads the array that starts at `at` into `out`, and returns where it ends.
pub fn read<T>(
    json: &[u8],
    at: usize,
    out: &mut Vec<T>,
    limit: usize,
    from_bits: impl Fn(u64) -> T,
) -> Result<usize, Fault>
where
    T: Copy,
{
    out.clear();
    if json.get(at) != Some(&b'[') {
        return Err(Fault::NoArray);
    }
    let mut at = skip_space(json, at + 1);
    if json.get(at) == Some(&b']') {
        return Ok(at + 1);
    }
    loop {
        at = read_short(json, at, out, limit, &from_bits);
        for _ in 0..PLAIN_STREAK {
            let (value, end) = integer(json, skip_space(json, at)).ok_or(Fault::Element(out.len()))?;
            if out.len() >= limit {
                return Err(Fault::TooLong);
            }
            at = skip_space(json, end) + 1;
            match json.get(at - 1) {
                Some(b',' | b']') => out.push(from_bits(value)),
                _ => return Err(Fault::Element(out.len())),
            }
            if json[at - 1] == b']' {
                return Ok(at);
            }
        }
    }
}

/// Reads elements of one to eight digits, with at most a space before and a comma right after, and
/// returns where the first other one starts.
#[inline]
fn read_short<T: Copy>(
    json: &[u8],
    mut start: usize,
    out: &mut Vec<T>,
    limit: usize,
    from_bits: impl Fn(u64) -> T,
) -> usize {
    let mut values = [from_bits(0); CHUNK];
    let mut chunk = start;
    // With the eight bytes before it, in which its first number may begin.
    while let Some(window) =
        chunk.checked_sub(8).and_then(|from| json.get(from..)?.first_chunk::<{ 8 + CHUNK }>())
        && out.len() < limit
    {
        let (mut count, mut is_clean) = (0, true);
        for comma in bits::each(commas(&window[8..])) {
            let word =
                u64::from_le_bytes(*window[comma..].first_chunk().expect("a comma is within its chunk"));
            let len = chunk + comma - start - usize::from(json[start] == b' ');
            let Some(value) = short_number(word, len) else {
                is_clean = false;
                break;
            };
            values[count % CHUNK] = from_bits(value);
            count += 1;
            start = chunk + comma + 1;
        }
        out.extend_from_slice(&values[..count]);
        if !is_clean || count == 0 {
            break;
        }
        chunk += CHUNK;
    }
    start
}

#[inline]
fn commas(chunk: &[u8]) -> u64 {
    let each = chunk
        .as_chunks()
        .0
        .iter()
        .map(|&bytes| u8x16::from_array(bytes).simd_eq(u8x16::splat(b',')).to_bitmask());
    each.enumerate().fold(0, |mask, (at, found)| mask | u64::from(found) << (16 * at))
}

/// The number in the last `len` bytes of `word`.
#[inline]
fn short_number(word: u64, len: usize) -> Option<u64> {
    /// The least value of each length that has no leading zero.
    const LEAST: [u64; 8] = [0, 10, 100, 1_000, 10_000, 100_000, 1_000_000, 10_000_000];
    let least = *LEAST.get(len.wrapping_sub(1))?;
    eight_digits((word ^ ZEROS) & u64::MAX << (64 - 8 * len)).filter(|&value| value >= least)
}

/// The value of eight digits, most significant first in memory, unless a byte is above nine.
#[inline]
fn eight_digits(digits: u64) -> Option<u64> {
    let are_digits = (digits.wrapping_add(0x7676_7676_7676_7676) | digits) & 0x8080_8080_8080_8080 == 0;
    let pairs = digits.wrapping_mul(10 << 8 | 1) >> 8 & 0x00ff_00ff_00ff_00ff;
    let fours = pairs.wrapping_mul(100 << 16 | 1) >> 16 & 0x0000_ffff_0000_ffff;
    are_digits.then_some(fours.wrapping_mul(10_000 << 32 | 1) >> 32)
}

/// The bits of the integer at `at`, and where it ends.
fn integer(json: &[u8], at: usize) -> Option<(u64, usize)> {
    let is_negative = json.get(at) == Some(&b'-');
    let start = at + usize::from(is_negative);
    let (mut value, mut end) = (0_u64, start);
    while let Some(eight) =
        json[end..].first_chunk().and_then(|&word| eight_digits(u64::from_le_bytes(word) ^ ZEROS))
    {
        value = value.checked_mul(100_000_000)?.checked_add(eight)?;
        end += 8;
    }
    while let Some(digit @ b'0'..=b'9') = json.get(end) {
        value = value.checked_mul(10)?.checked_add((digit - b'0').into())?;
        end += 1;
    }
    let is_proper = end == start + 1 || end > start && json[start] != b'0';
    let fits = !is_negative || value <= i64::MIN.unsigned_abs();
    (is_proper && fits).then(|| (if is_negative { value.wrapping_neg() } else { value }, end))
}
