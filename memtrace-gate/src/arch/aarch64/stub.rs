//! The fast path, written for each function. It needs only `x9` to `x17`, in which no function expects
//! anything, and it leaves the stack and the link register as they are.
//!
//! A stub's rare paths come first and its entry last, so every branch leads to an address that is known.
//!
//! # Changing code that other processors run
//!
//! Arm's manual (DDI 0487, "Concurrent modification and execution of instructions") lets one processor
//! write an instruction that another may be fetching only if the old and the new one are both among a few,
//! such as `b`, `nop` and `brk`. A function's first instruction rarely is. So memtrace never writes to a
//! page that another thread can run, and `memtrace-tracer/src/gate/rewrite.rs` does one of two things.
//!
//! - It writes in place only while the process's one thread is stopped, or before any thread can have
//!   reached the code. The kernel's `copy_to_user_page` then cleans the data cache and invalidates the
//!   instruction caches of all processors, for the write through `/proc/PID/mem`. The thread's return from
//!   the kernel is the context synchronization event that the manual demands of the executing side.
//! - Otherwise it writes to a second mapping, with the same maintenance, and has `mremap` move that into
//!   place. That unmaps the old pages and invalidates their translations on all processors before it maps the
//!   new ones, which is the manual's "break-before-make". A thread that fetches in between takes a fault and
//!   waits. Another may still run instructions that it had fetched from the old pages. Those are whole,
//!   since no location that it could fetch from was written, and old and new code may be mixed at will.
//!
//! The gate's own code is written to its file before that is mapped, and `__sync_icache_dcache` maintains
//! the caches as each page is first mapped for running.

use memtrace_common::arch::Rule;
use memtrace_common::probe::Role;

use super::assembler::{Assembler, Condition, X};
use super::prologue::Prologue;
use crate::image::{Jumps, StubCode};
use crate::layout::{COUNTDOWNS, CallFlags, FILTER};
use crate::plan::{GatedFunction, Operation};
use crate::runtime::{between, label, offset, routines};

/// The room between stubs is filled with `udf`.
pub(crate) const TRAP: u8 = 0;
/// How far the `nop` of each place that reports lies after its jump.
pub const NOP_AFTER_JUMP: u64 = 4;

// `gate.s` and `fast_paths.s` say what each routine expects in these.
const COUNTDOWN: X = X(9);
const ROLE: X = X(9);
const SIZE: X = X(10);
const OPERAND: X = X(11);
const TABLE: X = X(12);
const SUBJECT: X = X(13);
const NEXT: X = X(17);

/// The code between two labels of `fast_paths.s`.
macro_rules! piece {
    ($start:literal..$end:literal) => {
        between(label!($start), label!($end))
    };
}

/// The unwind rules of `gate.s`, by offset. Each routine that a stub leads to makes a frame.
pub(crate) fn rules_of_routines() -> Vec<(u64, Rule)> {
    vec![(0, Rule::FRAMED)]
}

/// Writes the stub at `address` for a function that has been moved by `bias`, in the gate at `gate`.
pub(crate) fn assemble(
    function: &GatedFunction,
    bias: u64,
    gate: u64,
    address: u64,
) -> Option<StubCode> {
    let mut stub = Stub { code: Assembler::at(address), function, bias, gate, resume: address };
    stub.resume_function()?;
    let entry = match function.operation {
        Operation::Free => stub.free(),
        Operation::OnHeap(role) => stub.on_heap(role),
        _ => stub.allocate(),
    }?;
    Some(StubCode { bytes: stub.code.finish(), entry, rules: vec![(0, Rule::NO_FRAME)] })
}

/// `None` if the `stub` is out of reach.
pub(crate) fn jumps(prologue: &Prologue, bias: u64, stub: u64) -> Option<Jumps> {
    let mut code = Assembler::at(prologue.site.wrapping_add(bias));
    code.b(stub)?;
    Some(Jumps { at_site: code.finish(), in_padding: None })
}

/// The methods that write a whole stub return its entry.
struct Stub<'a> {
    code: Assembler,
    function: &'a GatedFunction,
    bias: u64,
    gate: u64,
    /// The code at this address behaves as the function would without its patch.
    resume: u64,
}

impl Stub<'_> {
    fn free(&mut self) -> Option<u64> {
        let slow = self.code.here();
        self.run_routine(routines().free, self.resume)?;
        let entry = self.enter();
        self.test_filter()?;
        self.code.b_if(Condition::NotEqual, slow)?;
        self.resume_function().map(|()| entry)
    }

    fn on_heap(&mut self, Role(role): Role) -> Option<u64> {
        let entry = self.enter();
        self.code.mov_constant(ROLE, role.into());
        self.run_routine(offset(label!("on_heap")), self.resume).map(|()| entry)
    }

    fn allocate(&mut self) -> Option<u64> {
        let function = self.function;
        let unsampled = self.code.here();
        self.code.mov_constant(COUNTDOWN, 0);
        let due = self.code.here();
        self.code.mov_constant(OPERAND, function.flags().bits() as u16);
        if let Operation::New { substitute, .. } = function.operation {
            self.code.mov_address(TABLE, substitute.wrapping_add(self.bias))?;
        }
        self.run_routine(routines().allocate, self.resume)?;

        let mut uncounted = self.resume;
        if function.flags().contains(CallFlags::RESIZES) {
            uncounted = self.code.here();
            self.pass_on(unsampled)?;
        }
        let frees_first = matches!(function.operation, Operation::New { is_resize: true, .. });
        let counting = if frees_first { self.code.here() } else { self.enter() };
        self.measure()?;
        if let Some(largest) = function.largest {
            self.code.mov_constant(OPERAND, largest.try_into().ok()?);
            self.code.copy(piece!("compare_size".."count_down"));
            self.code.b_if(Condition::HigherOrSame, uncounted)?;
        }
        self.code.mov_address(TABLE, self.gate + COUNTDOWNS.start)?;
        self.code.copy(piece!("count_down".."test_filter"));
        self.code.b_if(Condition::LowerOrSame, due)?;
        // Another thread that shares the countdown may have left it below zero.
        self.code.b_if(Condition::Negative, due)?;
        self.pass_on(unsampled)?;
        if !frees_first {
            return Some(counting);
        }
        let entry = self.enter();
        self.code.mov(SUBJECT, X(0));
        self.run_routine(routines().free, counting).map(|()| entry)
    }

    /// Begins the path that the patch leads to. The gate needs the return address unsigned.
    fn enter(&mut self) -> u64 {
        let entry = self.code.here();
        if let Some((_, unsign)) = self.function.prologue.signing {
            self.code.word(unsign);
        }
        entry
    }

    /// The argument that is a block or a string.
    fn subject(&self) -> X {
        X(self.function.is_in_heap.into())
    }

    /// Puts the size of the request in its register.
    fn measure(&mut self) -> Option<()> {
        let GatedFunction { operation, size, count, is_in_words, .. } = *self.function;
        let is_string = matches!(operation, Operation::Duplicate | Operation::Resolve);
        match count.map(X) {
            Some(buffer) if operation == Operation::Resolve => {
                self.code.cbnz(buffer, self.resume)?;
                self.code.mov_all_ones(OPERAND);
            }
            Some(count) => self.code.mov(OPERAND, count),
            None if is_string => self.code.mov_all_ones(OPERAND),
            None if is_in_words => self.code.mov_constant(OPERAND, 8),
            None => {}
        }
        if is_string {
            self.code.mov(SUBJECT, self.subject());
            self.code.copy(piece!("measure_string".."multiply"));
        } else {
            self.code.mov(SIZE, X(size));
            if count.is_some() || is_in_words {
                self.code.copy(piece!("multiply".."compare_size"));
            }
        }
        Some(())
    }

    /// Lets a call go on that is no sample. It goes to `unsampled` if it resizes a block that may be one.
    fn pass_on(&mut self, unsampled: u64) -> Option<()> {
        if self.function.flags().contains(CallFlags::RESIZES) {
            self.test_filter()?;
            self.code.b_if(Condition::NotEqual, unsampled)?;
        }
        match self.function.jumps_to_another {
            true => self.run_routine(routines().wrap, self.resume),
            false => self.resume_function(),
        }
    }

    fn test_filter(&mut self) -> Option<()> {
        self.code.mov(SUBJECT, self.subject());
        self.code.mov_address(TABLE, self.gate + FILTER.start)?;
        self.code.copy(piece!("test_filter".."pieces_end"));
        Some(())
    }

    /// Jumps to a routine of `gate.s`, which goes on at `next`.
    fn run_routine(&mut self, routine: u64, next: u64) -> Option<()> {
        self.code.mov_address(NEXT, next)?;
        self.code.b(self.gate + routine)
    }

    /// Runs the prologue, the replaced instruction with it, and jumps to what follows.
    fn resume_function(&mut self) -> Option<()> {
        let Prologue { site, displaced, signing, .. } = self.function.prologue;
        if let Some((sign, _)) = signing {
            self.code.word(sign);
        }
        let site = site.wrapping_add(self.bias);
        match displaced {
            Some(word) => self.code.relocate(word, site),
            None => self.code.b(site),
        }
    }
}
