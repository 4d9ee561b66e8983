//! All the code that runs as part of one call: the function, and whatever it jumps to.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use super::{Flow, Instruction, Target};
use crate::arch::{self, padding, probe};
use crate::elf::Elf;

/// This is more than any allocator's entry point comes to.
const MAX_PARTS: usize = 64;
const MAX_PART_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub(crate) struct Body {
    pub(crate) parts: Vec<Range<u64>>,
    pub(crate) rets: BTreeSet<u64>,
    /// Tail calls of `memset` and its kin, which return their first argument.
    pub(crate) memset_tail_calls: BTreeSet<u64>,
    pub(crate) jump_targets: BTreeSet<u64>,
    pub(crate) call_targets: BTreeSet<u64>,
    /// The function may jump to code that is not here, and so return by some other `ret`.
    pub(crate) escapes: bool,
}

pub(crate) struct Explorer<'a> {
    elf: &'a Elf<'a>,
    boundaries: &'a [u64],
    linkage: HashMap<u64, (&'a [u8], Option<u64>)>,
}

enum Destination {
    Here(u64),
    /// `memset`, or one of its kin.
    Memset,
    OtherFile,
    /// The destination is in a register, as for a jump table.
    Unknown,
}

impl<'a> Explorer<'a> {
    pub(crate) fn new(elf: &'a Elf<'a>, boundaries: &'a [u64]) -> Self {
        Self { elf, boundaries, linkage: elf.linkage() }
    }

    pub(crate) fn body(&self, entry: u64) -> Body {
        let (mut body, mut pending) = (Body::default(), vec![entry]);
        while let Some(address) = pending.pop() {
            if body.parts.iter().any(|part| part.contains(&address)) {
                continue;
            }
            let Some(part) = self.function_at(address).filter(|_| body.parts.len() < MAX_PARTS)
            else {
                body.escapes = true;
                continue;
            };
            for instruction in arch::instructions(self.code(&part), part.start) {
                let Instruction { address, flow, .. } = instruction;
                match (flow, self.destination(&instruction)) {
                    (Flow::Return, _) if !probe::can_be_probed(&instruction) => body.escapes = true,
                    (Flow::Return, _) => _ = body.rets.insert(address),
                    (Flow::Call, Destination::Here(to)) => _ = body.call_targets.insert(to),
                    (Flow::Call, _) | (_, Destination::Unknown) => {}
                    (_, Destination::Here(to)) => {
                        body.jump_targets.insert(to);
                        pending.push(to);
                    }
                    (Flow::Jump, Destination::Memset) if instruction.direct_target().is_some() => {
                        _ = body.memset_tail_calls.insert(address)
                    }
                    (_, Destination::Memset | Destination::OtherFile) => body.escapes = true,
                }
            }
            body.parts.push(part);
        }
        body
    }

    /// Where a function leads that does nothing but jump.
    pub(crate) fn forwards_to(&self, entry: u64) -> Option<u64> {
        match self.destination(&self.first_jump(entry)?) {
            Destination::Here(to) => Some(to),
            _ => None,
        }
    }

    /// Places in padding that nothing runs, where a long jump fits and a short jump can reach.
    pub(crate) fn padding_near(&self, from: u64) -> impl Iterator<Item = u64> {
        let reach = from.saturating_sub(128)..from + 128;
        let first =
            self.boundaries.partition_point(|&boundary| boundary <= reach.start).saturating_sub(1);
        let pieces =
            self.boundaries[first..].windows(2).take_while(move |piece| piece[0] < reach.end);
        let places =
            pieces.filter(|piece| piece[1] - piece[0] <= MAX_PART_BYTES).flat_map(|piece| {
                padding::places_for_jumps(self.code(&(piece[0]..piece[1])), piece[0])
            });
        places.filter(move |place| reach.contains(place))
    }

    fn code(&self, range: &Range<u64>) -> &'a [u8] {
        let bytes = self.elf.bytes_from(range.start);
        &bytes[..bytes.len().min((range.end - range.start) as usize)]
    }

    /// The jump with which the code begins. One through a slot may take a few instructions to load that.
    fn first_jump(&self, address: u64) -> Option<Instruction> {
        let code = arch::instructions(self.elf.bytes_from(address), address);
        let mut code =
            code.filter(|it| !it.is_landing_pad).take(probe::MAX_STUB_INSTRUCTIONS).enumerate();
        let (before, first) = code.find(|(_, it)| it.flow != Flow::Next)?;
        let is_stub = before == 0 || matches!(first.target, Some(Target::Slot(_)));
        (first.flow == Flow::Jump && is_stub).then_some(first)
    }

    fn function_at(&self, address: u64) -> Option<Range<u64>> {
        let after = self.boundaries.partition_point(|&boundary| boundary <= address);
        let range = *self.boundaries.get(after.checked_sub(1)?)?..*self.boundaries.get(after)?;
        (range.end - range.start <= MAX_PART_BYTES).then_some(range)
    }

    /// Sees through the PLT.
    fn destination(&self, instruction: &Instruction) -> Destination {
        let bound_to = |slot: u64, if_nameless: Destination| match self.linkage.get(&slot) {
            Some((b"memset" | b"memcpy" | b"memmove", _)) => Destination::Memset,
            Some(&(_, Some(function))) => Destination::Here(function),
            Some((_, None)) => Destination::OtherFile,
            None => if_nameless,
        };
        match instruction.target {
            Some(Target::Address(to)) => match self.first_jump(to).and_then(|stub| stub.target) {
                // A stub with no name leads to a function chosen for the CPU, as those are.
                Some(Target::Slot(slot)) => bound_to(slot, Destination::Memset),
                _ => Destination::Here(to),
            },
            Some(Target::Slot(slot)) => bound_to(slot, Destination::OtherFile),
            Some(Target::Unknown) | None => Destination::Unknown,
        }
    }
}
