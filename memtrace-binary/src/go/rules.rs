//! The unwind rules for Go's code, which `.eh_frame` does not cover.

use std::ops::Range;

use memtrace_common::arch::{Cfa, Rule};

use super::program::GoProgram;
use super::table::GoFunction;
use crate::arch::{self, go};
use crate::code::Flow;
use crate::eh_frame::KnownFunction;
use crate::elf::Elf;

/// Functions may share their tables, so a small file could describe more rows than memory holds.
const MAX_ROWS: usize = 1 << 23;
/// These leave a goroutine for the thread's own stack and do not come back, so that stack ends in them.
const LEAVERS: [&[u8]; 2] = [b"runtime.mcall", b"runtime.morestack"];
/// The runtime's signal handler makes the code that it has interrupted seem to call these.
const INJECTED: [&[u8]; 2] = [b"runtime.asyncPreempt", b"runtime.sigpanic"];

pub(crate) fn rules(elf: &Elf<'_>, program: &GoProgram) -> Vec<KnownFunction> {
    let mut room = MAX_ROWS;
    let functions = program.table(elf.bytes()).functions().map_while(|function| {
        let rows = rows(elf, &function);
        room = room.checked_sub(rows.len().max(1))?;
        Some(KnownFunction { code: function.code(), rows })
    });
    // The linker lists the C functions of a cgo program too, but knows nothing of their frames.
    functions.filter(|function| !function.rows.is_empty()).collect()
}

/// Where two rows start at one address, the earlier one holds.
fn rows(elf: &Elf<'_>, function: &GoFunction<'_>) -> Vec<(u64, Rule)> {
    let code = function.code();
    if function.is_top_frame() || LEAVERS.contains(&function.name()) {
        return vec![(code.start, Rule::new(Cfa::OUTERMOST, 0))];
    }
    let is_injected = INJECTED.contains(&function.name());
    let rule = |bytes: i32| {
        let rule = if bytes == 0 {
            Rule::NO_FRAME
        } else {
            go::frame_rule(bytes, function.switches_stacks())
        };
        if is_injected { go::injected(rule) } else { rule }
    };
    let mut rows = Vec::new();
    if function.name() == b"runtime.asmcgocall" {
        let bytes =
            elf.bytes_from(code.start).get(..(code.end - code.start) as usize).unwrap_or_default();
        for (call, depth_at) in cgo_calls(bytes, code.start) {
            let frame = function.frame_sizes().find(|(range, _)| range.contains(&call.start));
            let Some((_, frame_bytes @ 0..128)) = frame else { continue };
            let to_goroutine = go::goroutine_rule(frame_bytes as u8, depth_at);
            rows.extend([(call.start, to_goroutine), (call.end, rule(frame_bytes))]);
        }
    }
    rows.extend(function.frame_sizes().map(|(range, bytes)| (range.start, rule(bytes))));
    rows
}

/// Each call of C code in `asmcgocall`, with the offset from the stack pointer of the word that leads back
/// to the goroutine's stack. The call comes just after the function has stored that word, and no other
/// call follows a store to the stack.
fn cgo_calls(code: &[u8], address: u64) -> Vec<(Range<u64>, i32)> {
    let (mut calls, mut stored) = (Vec::new(), None);
    for instruction in arch::instructions(code, address) {
        stored = go::stored_at(&instruction).or(stored);
        if instruction.flow == Flow::Call {
            calls
                .extend(stored.take().map(|offset| (instruction.address..instruction.end, offset)));
        }
    }
    calls
}
