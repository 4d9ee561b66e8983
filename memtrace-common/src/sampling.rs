//! Poisson sampling by bytes: each allocation is drawn on its own, with a probability in
//! proportion to its size, and then stands for all those like it that were passed over.
//!
//! No state carries from one draw to the next, so the interval may change at any moment without
//! bias.

/// The largest interval: `random * interval` must fit in 64 bits.
pub const MAX_INTERVAL: u64 = 1 << 32;
/// How many allocations `--sample auto` records before it starts to thin them.
pub const EXACT_ALLOCATIONS: u64 = 20_000;
/// The first step up from exact. Few blocks are smaller.
pub const MIN_INTERVAL: u64 = 32;

/// What one recorded block counts as, in the layout of the kernel's maps.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
pub struct RawWeight {
    pub bytes: u64,
    pub objects: u64,
    /// Summed over a sample, this estimates the variance of the sum of `bytes`, in units of
    /// [`VARIANCE_UNIT`].
    pub variance: u64,
}

/// The unit of variance, in square bytes. It is large enough that sums do not overflow.
pub const VARIANCE_UNIT: u64 = 256;

impl RawWeight {
    #[inline(always)]
    pub const fn exact(bytes: u64, objects: u64) -> Self {
        Self { bytes, objects, variance: 0 }
    }
}

/// Whether an allocation is recorded for certain. An interval of 0 or 1 records everything.
#[inline(always)]
pub fn is_certain(size: u64, interval: u64) -> bool {
    size.max(1) >= interval
}

/// Draws an allocation with probability `size / interval`, given a uniform `random`.
#[inline(always)]
pub fn is_drawn(size: u64, interval: u64, random: u32) -> bool {
    u64::from(random).wrapping_mul(interval) >> 32 < size.max(1)
}

/// The weight of a drawn allocation. `random` rounds its fraction of an object up or down, and
/// must be independent of the draw.
#[inline(always)]
pub fn weigh(size: u64, interval: u64, random: u32) -> RawWeight {
    if is_certain(size, interval) {
        return RawWeight::exact(size, 1);
    }
    scaled(size, if size == 0 { 0 } else { interval }, interval, random)
}

/// The weight of an allocation in which one of the gate's countdowns ran out, which happens with
/// probability `1 - exp(-size / interval)`.
#[inline(always)]
pub fn weigh_countdown(size: u64, interval: u64, random: u32) -> RawWeight {
    const ONE: u64 = 1 << 20;
    // From here the probability is within one part in eight million of certain.
    if size >= interval.wrapping_mul(16) || size == 0 {
        return RawWeight::exact(size, 1);
    }
    // With z = size / 2 interval, the weight is size / 2 + interval z coth z; and z coth z is
    // 1 + z² / (3 + z² / (5 + ...)).
    let z = (size * ONE).checked_div(interval * 2).unwrap_or(0);
    let mut fraction = 25 * ONE;
    for term in (0..12).rev() {
        fraction = (2 * term + 1) * ONE + (z * z).checked_div(fraction).unwrap_or(0);
    }
    let bytes = ((size * ONE / 2 + interval * fraction + u64::from(random) % ONE) / ONE).max(size);
    scaled(size, bytes, bytes, random)
}

/// `each` is the bytes that a block of `size` stands for, were it not empty.
#[inline(always)]
fn scaled(size: u64, bytes: u64, each: u64, random: u32) -> RawWeight {
    let rounding = u64::from(random).wrapping_mul(size) >> 32;
    RawWeight {
        bytes,
        objects: (each + rounding).checked_div(size).unwrap_or(each),
        variance: bytes.wrapping_mul(each - size).div_ceil(VARIANCE_UNIT),
    }
}

/// The least interval at which a trace with this many live blocks may sample.
///
/// It is exact up to half the quota, and then doubles 27 times, so that no address
/// space is large enough to reach the quota.
#[inline(always)]
pub fn floor_for_occupancy(blocks: u64, quota: u64) -> u64 {
    let Some(excess) = blocks.checked_sub(quota / 2) else {
        return 0;
    };
    let doublings = excess.wrapping_mul(56).checked_div(quota).unwrap_or(0);
    MIN_INTERVAL << doublings.min(27)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Evenly spread values stand in for a uniform source, so the expectation is computed.
    fn uniform(steps: u32) -> impl Iterator<Item = u32> {
        (0..steps).map(move |step| ((u64::from(step) << 32) / u64::from(steps)) as u32)
    }

    #[test]
    fn expected_weight_is_the_true_size_and_count() {
        let interval = 4096;
        for size in [0, 1, 16, 100, 3000, 4095, 4096, 1 << 24] {
            let drawn = uniform(1 << 16).filter(|&r| is_drawn(size, interval, r)).count();
            let chance = drawn as f64 / 65_536.0;
            let mean = |of: fn(RawWeight) -> u64| {
                uniform(1 << 16).map(|r| of(weigh(size, interval, r))).sum::<u64>() as f64
                    / 65_536.0
            };
            assert!((chance * mean(|w| w.bytes) - size as f64).abs() < 1e-6, "{size}");
            assert!((chance * mean(|w| w.objects) - 1.0).abs() < 1e-3, "{size}");
        }
    }

    #[test]
    fn a_countdowns_weight_is_the_size_over_its_probability() {
        for interval in [32_u64, 4096, 512 << 10, MAX_INTERVAL] {
            for size in (0..40).map(|power| 3 << power >> 1) {
                let expected = size as f64 / -(-(size as f64) / interval as f64).exp_m1();
                let weights =
                    (0..1024).map(|r| weigh_countdown(size, interval, r << 10).bytes as f64);
                let mean = weights.sum::<f64>() / 1024.0;
                assert!((mean / expected - 1.0).abs() < 1e-4, "{size} at {interval}: {mean}");
            }
        }
    }

    #[test]
    fn interval_zero_records_everything_as_it_is() {
        for size in [0, 1, u64::MAX] {
            assert!(is_drawn(size, 0, u32::MAX));
            assert_eq!(weigh(size, 0, u32::MAX), RawWeight::exact(size, 1));
        }
    }

    #[test]
    fn the_floor_is_exact_to_half_the_quota_and_at_its_top_before_the_quota() {
        assert_eq!(floor_for_occupancy(499, 1000), 0);
        assert_eq!(floor_for_occupancy(500, 1000), MIN_INTERVAL);
        assert_eq!(floor_for_occupancy(990, 1000), MAX_INTERVAL);
        assert_eq!(floor_for_occupancy(5000, 1000), MAX_INTERVAL);
    }
}
