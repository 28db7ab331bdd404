//! Asking for memory ahead of its use. A large index misses the cache on nearly every step, and misses
//! cost a tenth as much side by side as one after another.

#![expect(unsafe_code, reason = "stable Rust has no safe prefetch")]

const LINE: usize = 64;

#[inline]
pub fn prefetch_line<T>(address: *const T) {
    // SAFETY: a prefetch reads nothing and cannot fault, whatever the address.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Every cache line of a value.
#[inline]
pub fn prefetch<T: ?Sized>(value: &T) {
    let start = std::ptr::from_ref(value).cast::<u8>();
    let skew = if align_of_val(value) >= LINE { 0 } else { start.addr() % LINE };
    for offset in (0..size_of_val(value) + skew).step_by(LINE) {
        prefetch_line(start.wrapping_add(offset));
    }
}
