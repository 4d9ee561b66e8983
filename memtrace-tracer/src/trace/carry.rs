//! Hands the blocks that direct probes have recorded to the gates that take their place.

use std::hash::{BuildHasher, RandomState};
use std::io;

use memtrace_common::address::Address;
use memtrace_common::ledger::Block;
use memtrace_common::sampling::{RawWeight, VARIANCE_UNIT};
use memtrace_profile::record::{Account, Weight};
use memtrace_profile::time::{self, Tick};

use crate::gate::Gate;
use crate::govern::{Group, Resampled, resample};
use crate::kernel::{Kernel, TraceSlot};
use crate::model::{Notice, RawChange};

/// What the history must be told, if not every block could be handed over.
#[derive(Default)]
pub(super) struct Carried {
    pub(super) changes: Vec<RawChange>,
    /// The most bytes between the blocks that are still watched; 0 if all are.
    pub(super) interval: u64,
    pub(super) notice: Option<Notice>,
}

/// The `gates` have just taken the place of direct probes, and report every free until this is done.
pub(super) fn carry_over(
    kernel: &Kernel,
    slot: &TraceSlot,
    gates: &[&Gate],
) -> io::Result<Carried> {
    // From here on only gates record blocks in those heaps, and each knows its own.
    slot.forget_calls();
    kernel.wait_for_programs()?;
    let (blocks, now) = (kernel.blocks().of(slot)?, time::tick_of(time::now()));
    let count = blocks.len();
    let Resampled { whole, groups, interval } =
        resample(blocks, now.0, || RandomState::new().hash_one(0));
    let kept = groups.iter().flat_map(|group| &group.kept).map(|(block, _)| block);
    let addresses: Vec<Address> = whole.iter().chain(kept).map(|&(address, _)| address).collect();
    gates.iter().try_for_each(|gate| gate.adopt(&addresses))?;
    Ok(Carried {
        changes: groups.iter().flat_map(|group| reweigh(kernel, slot, group)).collect(),
        notice: (interval != 0)
            .then_some(Notice::Resampled { blocks: count, kept: addresses.len() }),
        interval,
    })
}

/// Takes a group's dropped blocks out of the table, and shares their weight among the others.
fn reweigh(kernel: &Kernel, slot: &TraceSlot, Group { kept, dropped }: &Group) -> Vec<RawChange> {
    let removed = dropped.iter().filter(|block| kernel.blocks().remove(slot, block));
    let weights = removed.chain(kept.iter().map(|(block, _)| block)).map(|(_, block)| block.weight);
    let mut left =
        weights.fold([0; 2], |[bytes, objects], it| [bytes + it.bytes, objects + it.objects]);
    let mut draws_left: u64 = kept.iter().map(|(_, draws)| draws).sum();
    let mut share_out = |(live, draws): &((Address, Block), u64)| {
        let share =
            |total: u64| (u128::from(total) * u128::from(*draws) / u128::from(draws_left)) as u64;
        let ([bytes, objects], Block { stack, weight: old, born, .. }) = (left.map(share), live.1);
        (left, draws_left) = ([left[0] - bytes, left[1] - objects], draws_left - draws);
        let more =
            Weight::exact(bytes.saturating_sub(old.bytes), objects.saturating_sub(old.objects));
        let doubt = bytes.saturating_mul(more.bytes) / VARIANCE_UNIT;
        let weight = RawWeight { bytes, objects, variance: old.variance.wrapping_add(doubt) };
        let (allocated, freed) = match kernel.blocks().reweigh(slot, live, weight) {
            true => (Weight { variance: doubt, ..Weight::default() }, Weight::default()),
            // The block has been freed meanwhile, at its old weight.
            false => (Weight::default(), more),
        };
        RawChange {
            account: Account::Heap,
            stack,
            origin: stack,
            born: Tick(born),
            allocated,
            freed,
        }
    };
    kept.iter().map(&mut share_out).collect()
}
