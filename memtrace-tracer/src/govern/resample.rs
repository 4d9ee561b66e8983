//! Thins the blocks that direct probes have recorded to as many as a gate can take over.
//!
//! The history stays as it is. What changes is how the frees are counted: a few blocks of each stack,
//! class of size and period are drawn by their size, and share the weight of all of them. So the estimate of what
//! has been freed has no bias, and is exact both if none of those blocks is freed and if all are.

use memtrace_common::address::Address;
use memtrace_common::ledger::{Block, StackHash, round_birth};
use memtrace_gate::layout::MAX_ADOPTED;

/// There are about this many draws by size, and at most as many more so that each group has one.
const DRAWS: usize = MAX_ADOPTED as usize / 4;

type Live = (Address, Block);

/// Blocks that stand for each other.
pub(crate) struct Group {
    /// Each of these comes with the number of times that it was drawn.
    pub(crate) kept: Vec<(Live, u64)>,
    pub(crate) dropped: Vec<Live>,
}

pub(crate) struct Resampled {
    /// These blocks are watched as they were.
    pub(crate) whole: Vec<Live>,
    pub(crate) groups: Vec<Group>,
    /// The most bytes between two draws; 0 if every block is kept.
    pub(crate) interval: u64,
}

fn size((_, block): &Live) -> u64 {
    block.weight.bytes.max(1)
}

/// `now` is the present second, and `random` gives uniform numbers.
pub(crate) fn resample(blocks: Vec<Live>, now: u32, mut random: impl FnMut() -> u64) -> Resampled {
    if blocks.len() <= 2 * DRAWS {
        return Resampled { whole: blocks, groups: Vec::new(), interval: 0 };
    }
    let interval = blocks.iter().map(size).fold(0, u64::saturating_add).div_ceil(DRAWS as u64);
    let (whole, mut small): (Vec<_>, Vec<_>) =
        blocks.into_iter().partition(|it| size(it) >= interval);
    // A group shares its objects as it does its bytes, so its objects must be about equally large.
    let class = |block: &Block| (block.weight.bytes / block.weight.objects.max(1)).checked_ilog2();
    small.sort_unstable_by_key(|(_, block)| (class(block), block.stack, block.born));
    // Groups span several periods, or even several stacks, only if there would be too many otherwise.
    let key = |(_, block): &Live, coarseness: u8| match coarseness {
        0 => (class(block), block.stack, round_birth(block.born, now)),
        1 => (class(block), block.stack, 0),
        _ => (class(block), StackHash::LOST, 0),
    };
    let split = |coarseness| small.chunk_by(move |a, b| key(a, coarseness) == key(b, coarseness));
    let coarseness = (0..2).find(|&coarseness| split(coarseness).count() <= DRAWS).unwrap_or(2);
    let groups = split(coarseness).map(|blocks| draw(blocks, interval, random())).collect();
    Resampled { whole, groups, interval }
}

/// Lays the blocks end to end, and draws those that lie under evenly spaced points.
fn draw(blocks: &[Live], interval: u64, random: u64) -> Group {
    let total = u128::from(blocks.iter().map(size).sum::<u64>());
    let (draws, offset) = (total.div_ceil(interval.into()), u128::from(random) % total);
    let (mut group, mut end, mut before) = (Group { kept: Vec::new(), dropped: Vec::new() }, 0, 0);
    for block in blocks {
        end += u128::from(size(block));
        let so_far = (end * draws + offset) / total;
        match so_far - std::mem::replace(&mut before, so_far) {
            0 => group.dropped.push(*block),
            count => group.kept.push((*block, count as u64)),
        }
    }
    group
}

#[cfg(test)]
mod tests {
    use memtrace_common::ledger::HeapId;
    use memtrace_common::sampling::RawWeight;

    use super::*;

    fn blocks(count: u64, stacks: u64, seconds: u64) -> Vec<Live> {
        let block = |index: u64| Block {
            stack: StackHash(index % stacks),
            weight: RawWeight::exact(if index % 5000 == 1 { 1 << 20 } else { 8 << (index % 7) }, 1),
            born: (1000 - index / stacks % seconds) as u32,
            heap: HeapId::NONE,
        };
        (0..count).map(|index| (Address(index), block(index))).collect()
    }

    #[test]
    fn any_number_of_blocks_stacks_and_ages_fits_a_gate() {
        for (count, stacks, seconds) in
            [(100_000, 3, 10), (100_000, 500, 200), (100_000, 90_000, 1)]
        {
            let Resampled { whole, groups, .. } =
                resample(blocks(count, stacks, seconds), 1000, || 7);
            let kept = whole.len() + groups.iter().map(|group| group.kept.len()).sum::<usize>();
            let dropped: usize = groups.iter().map(|group| group.dropped.len()).sum();
            assert!(kept as u64 <= MAX_ADOPTED / 2 && kept + dropped == count as usize, "{kept}");
            assert!(groups.iter().all(|group| !group.kept.is_empty()));
        }
    }

    /// Every offset is tried, so the expectation is computed.
    #[test]
    fn each_block_is_expected_to_stand_for_its_own_size() {
        let blocks = &blocks(40, 1, 1)[2..];
        let total: u64 = blocks.iter().map(size).sum();
        let mut drawn = [0; 40];
        for offset in 0..total {
            for ((address, _), count) in draw(blocks, 1000, offset).kept {
                drawn[address.0 as usize] += count;
            }
        }
        let draws = total.div_ceil(1000);
        assert!(blocks.iter().all(|block| drawn[block.0.0 as usize] == size(block) * draws));
    }
}
