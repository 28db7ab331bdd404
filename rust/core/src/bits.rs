//! Sets of offsets below 64, as masks: within a run, or within a window of bytes.

/// The offsets below `end`, which may be 64.
pub fn below(end: usize) -> u64 {
    !u64::MAX.unbounded_shl(end as u32)
}

pub fn range(start: usize, count: usize) -> u64 {
    below(count) << start
}

/// One past the highest offset.
pub fn end(mask: u64) -> usize {
    mask.bit_width() as usize
}

pub fn count(mask: u64) -> usize {
    mask.count_ones() as usize
}

pub fn has(mask: u64, offset: usize) -> bool {
    mask >> offset & 1 == 1
}

/// The offsets, ascending.
pub fn each(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let offset = (mask != 0).then(|| mask.trailing_zeros() as usize)?;
        mask &= mask - 1;
        Some(offset)
    })
}

/// In a run that starts at `depth`, the offsets at which a block `stride` times as large ends.
pub fn strided(depth: usize, stride: usize) -> u64 {
    if stride == 1 {
        return u64::MAX;
    }
    (stride - 1 - depth % stride..64).step_by(stride).fold(0, |mask, offset| mask | 1 << offset)
}
