//! The fast path, written for each function: a few instructions that need only the registers that no
//! function expects anything in, `rax`, `r10` and `r11`.

use std::collections::BTreeMap;

use iced_x86::code_asm::{
    AsmRegister64, CodeAssembler, byte_ptr, dword_ptr, eax, edi, esi, esp, get_gpr64, qword_ptr,
    r9, r10, r11, r11d, rax, rdi, rsi, rsp,
};
use iced_x86::{
    BlockEncoderOptions, Code, Decoder, DecoderOptions, IcedError, Instruction, MemoryOperand,
    Register,
};
use memtrace_common::address::Address;
use memtrace_common::arch::Rule;
use memtrace_common::probe::Role;

use super::prologue::{ARGUMENTS, LONG_JUMP, Prologue, SHORT_JUMP};
use crate::image::{Jumps, StubCode};
use crate::layout::{COUNTDOWN_BITS, COUNTDOWNS, FILTER, FILTER_BITS, FILTER_FACTOR, HASH_FACTOR};
use crate::plan::{GatedFunction, Operation};
use crate::runtime::{probe_offsets, routines};

type Result<T = ()> = std::result::Result<T, IcedError>;

/// The room between stubs is filled with `int3`.
pub(crate) const TRAP: u8 = 0xcc;
/// How far the `nop` of each place that reports lies after its jump.
pub const NOP_AFTER_JUMP: u64 = 2;

/// The unwind rules of `gate.s`, by offset. Only the two routines that call the allocator make a frame.
pub(crate) fn rules_of_routines() -> Vec<(u64, Rule)> {
    let routines = routines();
    vec![
        (routines.allocate, Rule::FRAMED),
        (probe_offsets().sample.0, Rule::NO_FRAME),
        (routines.wrap, Rule::FRAMED),
        (routines.free, Rule::NO_FRAME),
    ]
}

/// Writes the stub at `address` for a function that has been moved by `bias`, in the gate at `gate`.
pub(crate) fn assemble(
    function: &GatedFunction,
    bias: u64,
    gate: u64,
    address: u64,
) -> Option<StubCode> {
    let code = CodeAssembler::new(64).ok()?;
    let mut stub = Stub { code, rules: BTreeMap::new(), prologue: &function.prologue, bias, gate };
    stub.mark_as_site();
    let written = match function.operation {
        Operation::Free => stub.free(function.is_in_heap),
        Operation::OnHeap(role) => stub.on_heap(role),
        _ => stub.allocate(function),
    };
    written.and_then(|()| stub.finish(address)).ok()
}

/// `None` if the `stub` is out of reach.
pub(crate) fn jumps(prologue: &Prologue, bias: u64, stub: u64) -> Option<Jumps> {
    let long_jump = |from: u64| {
        let distance = i32::try_from(stub.wrapping_sub(from + LONG_JUMP as u64) as i64).ok()?;
        Some([&[0xe9], &distance.to_le_bytes()[..]].concat())
    };
    let site = prologue.site.wrapping_add(bias);
    let Some(pad) = prologue.pad.map(|pad| pad.wrapping_add(bias)) else {
        return Some(Jumps { at_site: long_jump(site)?, in_padding: None });
    };
    let distance = i8::try_from(pad.wrapping_sub(site + SHORT_JUMP as u64) as i64).ok()?;
    let in_padding = Some((Address(pad), long_jump(pad)?));
    Some(Jumps { at_site: vec![0xeb, distance as u8], in_padding })
}

struct Stub<'a> {
    code: CodeAssembler,
    /// The unwind rules, each by the index of the instruction from which it holds.
    rules: BTreeMap<usize, Rule>,
    prologue: &'a Prologue,
    bias: u64,
    gate: u64,
}

fn general(register: Register) -> AsmRegister64 {
    get_gpr64(register).expect("arguments and callee-saved registers are general ones")
}

impl Stub<'_> {
    fn finish(mut self, address: u64) -> Result<StubCode> {
        let options = BlockEncoderOptions::RETURN_NEW_INSTRUCTION_OFFSETS;
        let block = self.code.assemble_options(address, options)?.inner;
        let rules = self.rules.into_iter().filter_map(|(index, rule)| {
            // The assembler gives no offset for a branch that it has replaced with several instructions.
            let offset = block.new_instruction_offsets.get(index).filter(|&&it| it != u32::MAX)?;
            Some((u64::from(*offset), rule))
        });
        Ok(StubCode { rules: rules.collect(), bytes: block.code_buffer, entry: address })
    }

    /// Has this rule hold from the next instruction on.
    fn mark(&mut self, rule: Rule) {
        self.rules.insert(self.code.instructions().len(), rule);
    }

    /// The next instruction finds the stack as the function has left it at its patch.
    fn mark_as_site(&mut self) {
        self.mark(self.prologue.rule_after((self.prologue.site - self.prologue.entry) as usize));
    }

    fn free(&mut self, is_in_heap: bool) -> Result {
        let (mut slow, mut resume) = (self.code.create_label(), self.code.create_label());
        self.undo_prologue()?;
        self.test_filter(if is_in_heap { rsi } else { rdi })?;
        self.code.jc(slow)?;
        self.code.set_label(&mut resume)?;
        self.resume_function(self.prologue.entry)?;
        self.code.set_label(&mut slow)?;
        let swap = |code: &mut CodeAssembler| if is_in_heap { code.xchg(rdi, rsi) } else { Ok(()) };
        swap(&mut self.code)?;
        self.code.call(self.gate + routines().free)?;
        swap(&mut self.code)?;
        self.code.jmp(resume)
    }

    fn on_heap(&mut self, Role(role): Role) -> Result {
        self.undo_prologue()?;
        self.code.mov(eax, u32::from(role))?;
        self.code.call(self.gate + probe_offsets().heap.0)?;
        self.resume_function(self.prologue.entry)
    }

    fn allocate(&mut self, function: &GatedFunction) -> Result {
        let [mut uncounted, mut unsampled, mut due, mut slow, mut resume] =
            [(); 5].map(|()| self.code.create_label());
        let is_resolving = function.operation == Operation::Resolve;
        let frees_first = matches!(function.operation, Operation::New { is_resize: true, .. });
        let undoes_late =
            self.prologue.is_clear && !(function.jumps_to_another || is_resolving || frees_first);
        if !undoes_late {
            self.undo_prologue()?;
        }
        if frees_first {
            self.code.call(self.gate + routines().free)?;
        }
        if let Some(buffer) = function.count.filter(|_| is_resolving) {
            self.code.test(general(ARGUMENTS[buffer]), general(ARGUMENTS[buffer]))?;
            self.code.jnz(resume)?;
        }
        let subject = general(ARGUMENTS[usize::from(function.is_in_heap)]);
        let size = match function.operation {
            Operation::Duplicate => self.string_size(subject, function.count)?,
            Operation::Resolve => self.string_size(subject, None)?,
            _ => self.size(function)?,
        };
        let is_resize = matches!(function.operation, Operation::Resize | Operation::ResizeInPlace);
        if let Some(largest) = function.largest {
            self.code.lea(rax, qword_ptr(size - 1))?;
            self.code.cmp(rax, largest as i32)?;
            self.code.jae(if is_resize { uncounted } else { resume })?;
        }
        // Threads have stacks of their own, so the stack pointer spreads them over the countdowns.
        // The allocator's loads may wait until the store's address is known, so each cycle counts.
        self.code.mov(eax, esp)?;
        self.code.shr(eax, 16)?;
        self.code.imul_3(eax, eax, HASH_FACTOR)?;
        self.code.and(eax, (64 << COUNTDOWN_BITS) - 64)?;
        self.load_address(r11, self.gate + COUNTDOWNS.start)?;
        self.code.sub(qword_ptr(r11 + rax), size)?;
        self.code.jbe(due)?;
        // Another thread that shares the countdown may have left it below zero.
        self.code.js(due)?;
        if is_resize {
            self.code.set_label(&mut uncounted)?;
            self.test_filter(subject)?;
            self.code.jc(unsampled)?;
        }
        if function.jumps_to_another {
            self.code.lea(r11, qword_ptr(resume))?;
            self.code.jmp(self.gate + routines().wrap)?;
        }
        if undoes_late {
            self.resume_function(self.prologue.site)?;
        }
        self.code.set_label(&mut resume)?;
        self.resume_function(self.prologue.entry)?;

        if undoes_late {
            self.mark_as_site();
        }
        self.code.set_label(&mut unsampled)?;
        self.code.xor(eax, eax)?;
        self.code.jmp(slow)?;
        self.code.set_label(&mut due)?;
        self.code.add(rax, r11)?;
        self.code.set_label(&mut slow)?;
        if undoes_late {
            self.undo_prologue()?;
        }
        self.code.or(rax, function.flags().bits())?;
        self.code.mov(r10, size)?;
        self.code.lea(r11, qword_ptr(resume))?;
        if let Operation::New { substitute, .. } = function.operation {
            self.load_address(r9, substitute.wrapping_add(self.bias))?;
        }
        self.code.jmp(self.gate + routines().allocate)
    }

    /// Returns the register that holds the size. A product that overflows becomes too much to get.
    fn size(&mut self, function: &GatedFunction) -> Result<AsmRegister64> {
        let size = general(ARGUMENTS[function.size]);
        if function.is_in_words {
            return self.code.imul_3(r10, size, 8).map(|()| r10);
        }
        let Some(count) = function.count else {
            return Ok(size);
        };
        self.code.mov(r10, size)?;
        self.code.mov(r11, -1_i64)?;
        self.code.imul_2(r10, general(ARGUMENTS[count]))?;
        self.code.cmovo(r10, r11)?;
        Ok(r10)
    }

    /// The same for a copy of `string`, whose length the argument at `limit` may bound.
    fn string_size(
        &mut self,
        string: AsmRegister64,
        limit: Option<usize>,
    ) -> Result<AsmRegister64> {
        let [mut next, mut end] = [(); 2].map(|()| self.code.create_label());
        self.code.xor(r10, r10)?;
        self.code.test(string, string)?;
        self.code.jz(end)?;
        self.code.set_label(&mut next)?;
        if let Some(limit) = limit {
            self.code.cmp(r10, general(ARGUMENTS[limit]))?;
            self.code.jae(end)?;
        }
        self.code.cmp(byte_ptr(string + r10), 0)?;
        self.code.je(end)?;
        self.code.inc(r10)?;
        self.code.jmp(next)?;
        self.code.set_label(&mut end)?;
        self.code.inc(r10)?;
        Ok(r10)
    }

    /// Sets the carry if `block`, which is the first or the second argument, may have been sampled.
    fn test_filter(&mut self, block: AsmRegister64) -> Result {
        // The hash is worked out twice for want of a register: for the filter's word, and for the bit in it.
        let block = if block == rdi { edi } else { esi };
        self.code.imul_3(eax, block, FILTER_FACTOR)?;
        self.code.shr(eax, 32 - FILTER_BITS + u32::BITS.ilog2())?;
        self.load_address(r11, self.gate + FILTER.start)?;
        self.code.mov(eax, dword_ptr(r11 + rax * 4))?;
        self.code.imul_3(r11d, block, FILTER_FACTOR)?;
        self.code.shr(r11d, 32 - FILTER_BITS)?;
        self.code.bt(eax, r11d)
    }

    fn undo_prologue(&mut self) -> Result {
        let undo = &self.prologue.undo;
        for &(register, depth) in &undo.registers {
            self.code.mov(general(register), qword_ptr(rsp + (undo.depth - depth)))?;
        }
        if undo.depth != 0 {
            self.code.add(rsp, undo.depth)?;
        }
        self.mark(Rule::NO_FRAME);
        Ok(())
    }

    /// Runs the prologue from `start`, the replaced instruction with it, and jumps to what follows.
    fn resume_function(&mut self, start: u64) -> Result {
        let mut length = (start - self.prologue.entry) as usize;
        let (bytes, start) = (&self.prologue.bytes[length..], start.wrapping_add(self.bias));
        for mut instruction in Decoder::with_ip(64, bytes, start, DecoderOptions::NONE) {
            if instruction.is_call_near() {
                // With a return address in here, no unwinder could go on.
                self.load_address(r11, instruction.next_ip())?;
                self.code.push(r11)?;
                self.mark(Rule::NO_FRAME);
                return self.code.jmp(instruction.near_branch64());
            }
            // The assembler would take an address for a label.
            instruction.set_ip(0);
            self.code.add_instruction(instruction)?;
            length += instruction.len();
            self.mark(self.prologue.rule_after(length));
        }
        self.code.jmp(start + bytes.len() as u64)?;
        self.mark(Rule::NO_FRAME);
        Ok(())
    }

    fn load_address(&mut self, register: AsmRegister64, address: u64) -> Result {
        let relative = MemoryOperand::with_base_displ(Register::RIP, address as i64);
        self.code.add_instruction(Instruction::with2(
            Code::Lea_r64_m,
            Register::from(register),
            relative,
        )?)
    }
}
