//! JSON arrays of integers.
//!
//! The text is checked and its commas are found 64 bytes at a time, so the numbers between them convert
//! side by side, in the 128-bit vectors that every x86-64 and aarch64 processor has. Whatever that does not
//! fit goes to a plain parser.

use bytemuck::cast;
use wide::{i16x8, u8x16, u16x8, u64x2};

use super::masks;
use crate::bits;

const CHUNK: usize = 64;
/// Numbers are converted once this many are found. A chunk adds fewer than as many again.
const BATCH: usize = 64;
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
) -> Result<usize, Fault> {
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
/// returns where the first that it did not read starts.
fn read_short<T>(
    json: &[u8],
    mut at: usize,
    out: &mut Vec<T>,
    limit: usize,
    from_bits: impl Fn(u64) -> T,
) -> usize {
    let mut words = [0; 2 * BATCH];
    let mut count = BATCH;
    while count >= BATCH && out.len() < limit {
        count = 0;
        // With the eight bytes before it, since each number is taken as the eight bytes up to its comma.
        while count < BATCH
            && let Some(window) =
                json.get(at.wrapping_sub(8)..).and_then(<[u8]>::first_chunk::<{ 8 + CHUNK }>)
            && let mut commas @ 1.. = checked_commas(&window[8..])
        {
            at += bits::end(commas);
            let mut fours = words[count..].as_chunks_mut::<4>().0.iter_mut();
            count += bits::count(commas);
            // Four at a time and past the last, which costs less than a mispredicted end.
            while let Some(four) = fours.next().filter(|_| commas != 0) {
                for word in four {
                    let bytes = window[commas.trailing_zeros() as usize..].first_chunk();
                    *word = u64::from_le_bytes(*bytes.expect("a window is longer than its chunk"));
                    commas &= commas.wrapping_sub(1);
                }
            }
        }
        let mut values = [0; 2 * BATCH];
        let fours = words[..count.next_multiple_of(4)].as_chunks().0;
        for (four, values) in fours.iter().zip(values.as_chunks_mut().0) {
            *values = trailing_numbers(*four);
        }
        out.extend(values[..count].iter().map(|&value| from_bits(value.into())));
    }
    at
}

/// The commas of a chunk that begins with an element; none unless all before the last is short numbers.
#[inline]
fn checked_commas(chunk: &[u8]) -> u64 {
    let digits = masks::passing(chunk, |bytes| are_digits(bytes - u8x16::splat(b'0')));
    let find = |byte| masks::equal_to(chunk, byte);
    let (zeros, commas, spaces) = (find(b'0'), find(b','), find(b' '));
    let eight_in_a_row = [1, 2, 4].into_iter().fold(digits, |run, length| run & run >> length);
    let faults = !(digits | commas | spaces)
        | spaces & !(commas << 1 | 1)
        | commas & !(digits << 1)
        | zeros & !(digits << 1) & digits >> 1
        | eight_in_a_row & digits >> 8;
    if faults & bits::below(bits::end(commas)) == 0 { commas } else { 0 }
}

#[inline]
fn are_digits(values: u8x16) -> u8x16 {
    values.min(u8x16::splat(9)).simd_eq(values)
}

/// The numbers that these words of text end in.
#[inline]
fn trailing_numbers(words: [u64; 4]) -> [u32; 4] {
    let fours = cast::<_, [u8x16; 2]>(words).map(|text| {
        let values = text - u8x16::splat(b'0');
        let others: u64x2 = cast(!are_digits(values));
        let before = [8_u32, 16, 32].into_iter().fold(others, |before, shift| before | before >> shift);
        let digits: u16x8 = cast(cast::<_, u64x2>(values) & !before);
        let pairs: i16x8 = cast((digits * u16x8::splat(10 << 8 | 1)) >> 8_u32);
        pairs.dot(cast([[100_i16, 1]; 4]))
    });
    cast(i16x8::from_i32x8_saturate(cast(fours)).dot(cast([[10_000_i16, 1]; 4])))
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
