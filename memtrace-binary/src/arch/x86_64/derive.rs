//! Derives unwind rows for code that has none, such as musl's, by following what each instruction
//! does to the stack pointer.

use std::collections::BTreeSet;
use std::ops::Range;

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register};
use memtrace_common::arch::{Cfa, Rule, Saved};

use super::instruction::{copy, decode, target, written};

const SYS_RT_SIGRETURN: u64 = 15;

#[derive(Default)]
pub(crate) struct Derived {
    pub(crate) rows: Vec<(u64, Rule)>,
    pub(crate) functions: Vec<u64>,
}

/// `known` lists, in order, addresses at which functions begin.
pub(crate) fn rows<'a>(
    bytes_from: impl Fn(u64) -> &'a [u8],
    gaps: &[Range<u64>],
    known: &[u64],
    entry: u64,
) -> Derived {
    let sweep = |range: &Range<u64>| {
        let bytes = bytes_from(range.start);
        decode(&bytes[..bytes.len().min((range.end - range.start) as usize)], range.start)
    };
    let mut starts: BTreeSet<u64> = gaps.iter().map(|gap| gap.start).chain([entry]).collect();
    let mut jumps = Vec::new();
    for gap in gaps {
        starts.extend(
            known[known.partition_point(|&start| start < gap.start)..]
                .iter()
                .take_while(|&&start| start < gap.end),
        );
        for instruction in sweep(gap) {
            match instruction.mnemonic() {
                Mnemonic::Call => starts.extend(target(&instruction)),
                Mnemonic::Jmp => {
                    jumps.extend(target(&instruction).map(|to| (instruction.ip(), to)))
                }
                Mnemonic::Lea if instruction.is_ip_rel_memory_operand() => {
                    starts.insert(instruction.ip_rel_memory_address());
                }
                _ => {}
            }
        }
    }
    // A jump that passes over the start of a function, to an aligned address, is a tail call.
    jumps.retain(|&(from, to)| {
        to % 16 == 0 && starts.range(from.min(to) + 1..from.max(to) + 1).next().is_some()
    });
    starts.extend(jumps.iter().map(|jump| jump.1));

    let mut derived = Derived::default();
    for gap in gaps {
        let edges: Vec<u64> = starts.range(gap.clone()).copied().chain([gap.end]).collect();
        for function in edges.windows(2) {
            let code: Vec<Instruction> = sweep(&(function[0]..function[1])).collect();
            let first = State { is_outermost: function[0] == entry, ..State::AT_ENTRY };
            derived.functions.push(function[0]);
            derived.add(&code, &follow(&code, first));
        }
    }
    derived
}

impl Derived {
    fn add(&mut self, code: &[Instruction], states: &[Option<State>]) {
        for (index, (instruction, state)) in code.iter().zip(states).enumerate() {
            let is_sigreturn = instruction.mnemonic() == Mnemonic::Mov
                && instruction.op0_register().full_register() == Register::RAX
                && instruction.try_immediate(1).is_ok_and(|number| number == SYS_RT_SIGRETURN)
                && code.get(index + 1).is_some_and(|next| next.mnemonic() == Mnemonic::Syscall);
            if is_sigreturn {
                // A return address is looked up one byte early.
                let start = instruction.ip().saturating_sub(1);
                self.rows.pop_if(|row| row.0 == start);
                self.rows.push((start, Rule::new(Cfa::SIGNAL, 0)));
            } else if let Some(rule) = state.map(State::rule)
                && self.rows.last().is_none_or(|row| index == 0 || row.1 != rule)
            {
                self.rows.push((instruction.ip(), rule));
            }
        }
    }
}

/// The state before each instruction of one function; `None` for padding.
fn follow(code: &[Instruction], first: State) -> Vec<Option<State>> {
    let mut states = vec![None; code.len()];
    let mut factory = InstructionInfoFactory::new();
    // What no branch reaches is a case of a jump table if there is one, or else another function.
    let mut unreached = first;
    for seed in 0..code.len() {
        if states[seed].is_some()
            || seed > 0 && matches!(code[seed].mnemonic(), Mnemonic::Nop | Mnemonic::Int3)
        {
            continue;
        }
        let mut pending = vec![(seed, unreached)];
        unreached.is_outermost = false;
        while let Some((index, state)) = pending.pop() {
            let Some(slot @ None) = states.get_mut(index) else { continue };
            *slot = Some(state);
            let instruction = &code[index];
            let after = state.after(instruction, &mut factory);
            let flow = instruction.flow_control();
            match flow {
                // What follows a call may be no successor, if the call never returns. Branches are
                // surer, so they go first.
                FlowControl::Call | FlowControl::IndirectCall => {
                    pending.insert(0, (index + 1, after))
                }
                FlowControl::Next | FlowControl::ConditionalBranch => {
                    pending.push((index + 1, after))
                }
                FlowControl::IndirectBranch if state.depth != State::AT_ENTRY.depth => {
                    unreached = state
                }
                _ => {}
            }
            if matches!(flow, FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch) {
                let destination = target(instruction)
                    .and_then(|to| code.binary_search_by_key(&to, Instruction::ip).ok());
                pending.extend(destination.map(|index| (index, after)));
            }
        }
    }
    states
}

#[derive(Clone, Copy)]
struct State {
    /// How far the frame address is above `rsp`, if that is known.
    depth: Option<i32>,
    /// And above `rbp`.
    frame: Option<i32>,
    bp: Saved,
    bx: Saved,
    is_outermost: bool,
}

impl State {
    const AT_ENTRY: Self = Self {
        depth: Some(8),
        frame: None,
        bp: Saved::UNCHANGED,
        bx: Saved::UNCHANGED,
        is_outermost: false,
    };

    fn rule(self) -> Rule {
        let (cfa, offset) = match (self.depth, self.frame) {
            _ if self.is_outermost => return Rule::new(Cfa::OUTERMOST, 0),
            (_, Some(offset)) => (Cfa::BP, offset),
            (Some(offset @ 8..), _) => (Cfa::SP, offset),
            _ => return Rule::UNKNOWN,
        };
        Rule { bp: self.bp, bx: self.bx, ..Rule::new(cfa, offset) }
    }

    fn after(mut self, instruction: &Instruction, factory: &mut InstructionInfoFactory) -> Self {
        if matches!(instruction.flow_control(), FlowControl::Call | FlowControl::IndirectCall) {
            return self;
        }
        let written = written(factory, instruction);
        let (mnemonic, first) = (instruction.mnemonic(), instruction.op0_register());
        let deeper = |base: Option<i32>, bytes: i64| base?.checked_add(bytes.try_into().ok()?);
        let immediate = instruction.try_immediate(1).ok().map(|value| value as i64);
        if written.contains(&Register::RSP) {
            self.depth = match mnemonic {
                Mnemonic::Leave => deeper(self.frame, -8),
                _ if first != Register::RSP => {
                    deeper(self.depth, -i64::from(instruction.stack_pointer_increment()))
                }
                Mnemonic::Sub => immediate.and_then(|bytes| deeper(self.depth, bytes)),
                Mnemonic::Add => immediate.and_then(|bytes| deeper(self.depth, -bytes)),
                Mnemonic::Mov if copy(instruction) == Some((Register::RSP, Register::RBP)) => {
                    self.frame
                }
                Mnemonic::Lea if instruction.memory_base() == Register::RBP => {
                    deeper(self.frame, -(instruction.memory_displacement64() as i64))
                }
                _ => None,
            };
        }
        if written.contains(&Register::RBP) {
            self.frame =
                self.depth.filter(|_| copy(instruction) == Some((Register::RBP, Register::RSP)));
            // Only the entry of a program or a thread clears a frame pointer that it has not saved.
            self.is_outermost |= mnemonic == Mnemonic::Xor && self.bp == Saved::UNCHANGED;
        }
        for (register, saved) in [(Register::RBP, &mut self.bp), (Register::RBX, &mut self.bx)] {
            let is_pushed = mnemonic == Mnemonic::Push
                && instruction.op0_kind() == OpKind::Register
                && first == register;
            if is_pushed && *saved == Saved::UNCHANGED {
                *saved = self.depth.map_or(Saved::LOST, |depth| Saved::at(-i64::from(depth)));
            } else if self.depth == Self::AT_ENTRY.depth {
                *saved = Saved::UNCHANGED;
            }
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::super::instruction::hex;
    use super::*;

    /// The rule at each of `addresses`, for code at 0x100.
    fn rules<const N: usize>(code: &str, addresses: [u64; N]) -> [(Cfa, i32); N] {
        let code = hex(code);
        let gap = 0x100..0x100 + code.len() as u64;
        let rows = rows(|address| &code[address as usize - 0x100..], &[gap], &[], 0).rows;
        addresses.map(|address| {
            rows.iter().rfind(|row| row.0 <= address).map(|row| (row.1.cfa, row.1.offset)).unwrap()
        })
    }

    #[test]
    fn a_branch_past_an_early_return_keeps_the_frame() {
        // push rbx; sub rsp, 16; je +6; add rsp, 16; pop rbx; ret; call rax; ud2
        let found =
            rules("53 4883ec10 7406 4883c410 5b c3 ffd0 0f0b", [0x100, 0x105, 0x10c, 0x10e]);
        assert_eq!(found, [(Cfa::SP, 8), (Cfa::SP, 32), (Cfa::SP, 8), (Cfa::SP, 32)]);
    }

    #[test]
    fn alloca_goes_by_the_frame_pointer() {
        // push rbp; mov rbp, rsp; sub rsp, rax; call rax; leave; ret
        assert_eq!(
            rules("55 4889e5 4829c4 ffd0 c9 c3", [0x108, 0x10a]),
            [(Cfa::BP, 16), (Cfa::SP, 8)]
        );
    }

    #[test]
    fn the_cases_of_a_jump_table_share_its_frame() {
        // push rbx; jmp rax; call rcx; pop rbx; ret
        assert_eq!(rules("53 ffe0 ffd1 5b c3", [0x104]), [(Cfa::SP, 16)]);
    }

    #[test]
    fn a_new_thread_and_a_signal_return_are_recognized() {
        // xor ebp, ebp; pop rdi; call r9; hlt; ud2; nop; mov eax, 15; syscall
        let found = rules("31ed 5f 41ffd1 f4 0f0b 90 b80f000000 0f05", [0x105, 0x109]);
        assert_eq!(found.map(|rule| rule.0), [Cfa::OUTERMOST, Cfa::SIGNAL]);
    }
}
