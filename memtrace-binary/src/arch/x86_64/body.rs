//! All the code that runs as part of one call: the function, and whatever it jumps to.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use iced_x86::{FlowControl, Instruction, Mnemonic};

use super::instruction::{decode, target};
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
            for instruction in self.instructions(part.start).take_while(|next| next.ip() < part.end)
            {
                let flow = instruction.flow_control();
                let is_call = matches!(flow, FlowControl::Call | FlowControl::IndirectCall);
                match (flow, self.destination(&instruction)) {
                    (FlowControl::Return, _) => _ = body.rets.insert(instruction.ip()),
                    (_, Destination::Here(to)) if is_call => _ = body.call_targets.insert(to),
                    (_, Destination::Here(to)) => {
                        body.jump_targets.insert(to);
                        pending.push(to);
                    }
                    (_, Destination::OtherFile) => body.escapes |= !is_call,
                    (FlowControl::UnconditionalBranch, Destination::Memset) => {
                        _ = body.memset_tail_calls.insert(instruction.ip())
                    }
                    (_, Destination::Memset) => body.escapes |= !is_call,
                    (_, Destination::Unknown) => {}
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

    /// Places of five bytes, in padding, that nothing runs and that a short jump can reach.
    pub(crate) fn padding_near(&self, from: u64) -> impl Iterator<Item = u64> {
        let reach = from.saturating_sub(128)..from + 128;
        let first =
            self.boundaries.partition_point(|&boundary| boundary <= reach.start).saturating_sub(1);
        let pieces =
            self.boundaries[first..].windows(2).take_while(move |piece| piece[0] < reach.end);
        let places =
            pieces.filter(|piece| piece[1] - piece[0] <= MAX_PART_BYTES).flat_map(|piece| {
                let code: Vec<_> =
                    self.instructions(piece[0]).take_while(|next| next.ip() < piece[1]).collect();
                dead_runs(&code)
                    .into_iter()
                    .flat_map(|run| (run.start..run.end.saturating_sub(4)).step_by(5))
            });
        places.filter(move |place| reach.contains(place))
    }

    fn instructions(&self, address: u64) -> impl Iterator<Item = Instruction> {
        decode(self.elf.bytes_from(address), address)
    }

    fn first_jump(&self, address: u64) -> Option<Instruction> {
        let first =
            self.instructions(address).find(|first| first.mnemonic() != Mnemonic::Endbr64)?;
        (first.mnemonic() == Mnemonic::Jmp).then_some(first)
    }

    fn function_at(&self, address: u64) -> Option<Range<u64>> {
        let after = self.boundaries.partition_point(|&boundary| boundary <= address);
        let range = *self.boundaries.get(after.checked_sub(1)?)?..*self.boundaries.get(after)?;
        (range.end - range.start <= MAX_PART_BYTES).then_some(range)
    }

    /// Sees through the PLT.
    fn destination(&self, instruction: &Instruction) -> Destination {
        let through_table = |branch: &Instruction| {
            let is_indirect = matches!(
                branch.flow_control(),
                FlowControl::IndirectBranch | FlowControl::IndirectCall
            );
            (is_indirect && branch.is_ip_rel_memory_operand()).then(|| {
                match self.linkage.get(&branch.ip_rel_memory_address()) {
                    Some((b"memset" | b"memcpy" | b"memmove", _)) => Destination::Memset,
                    Some(&(_, Some(function))) => Destination::Here(function),
                    // A stub with no name leads to a function chosen for the CPU, as those are.
                    None if branch.ip() != instruction.ip() => Destination::Memset,
                    _ => Destination::OtherFile,
                }
            })
        };
        match target(instruction) {
            Some(to) => self
                .first_jump(to)
                .and_then(|stub| through_table(&stub))
                .unwrap_or(Destination::Here(to)),
            None => through_table(instruction).unwrap_or(Destination::Unknown),
        }
    }
}

/// The runs of padding in one function, or in the gap after one, that nothing falls or jumps into.
fn dead_runs(code: &[Instruction]) -> Vec<Range<u64>> {
    let is_padding = |instruction: &Instruction| {
        matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3)
    };
    let targets: BTreeSet<u64> = code.iter().filter_map(target).collect();
    let (mut runs, mut is_dead) = (Vec::new(), code.iter().all(is_padding));
    for run in code.chunk_by(|a, b| is_padding(a) == is_padding(b)) {
        let (first, last) = (&run[0], &run[run.len() - 1]);
        let range = first.ip()..last.next_ip();
        // Only alignment ends on a boundary. A lone `nop` may be a case of a jump table.
        if is_dead
            && is_padding(first)
            && range.end % 8 == 0
            && targets.range(range.clone()).next().is_none()
        {
            runs.push(range);
        }
        is_dead = matches!(last.mnemonic(), Mnemonic::Ret | Mnemonic::Jmp);
    }
    runs
}
