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
#[inline]
pub fn strided(depth: usize, stride: usize) -> u64 {
    if stride == 1 {
        return u64::MAX;
    }
    let first = stride - 1 - depth % stride;
    MULTIPLES.get(stride).copied().unwrap_or(1).unbounded_shl(first as u32)
}

/// For each stride, the offsets that are multiples of it.
static MULTIPLES: [u64; 64] = {
    let mut masks = [0; 64];
    let mut stride = 1;
    while stride < 64 {
        let mut offset = 0;
        while offset < 64 {
            masks[stride] |= 1 << offset;
            offset += stride;
        }
        stride += 1;
    }
    masks
};

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strided_offsets_are_those_whose_end_is_a_multiple() {
        for (depth, stride) in (0..140).flat_map(|depth| (1..140).map(move |stride| (depth, stride))) {
            let expected: Vec<_> = (0..64).filter(|offset| (depth + offset + 1) % stride == 0).collect();
            assert_eq!(each(strided(depth, stride)).collect::<Vec<_>>(), expected, "{depth} {stride}");
        }
    }
}
