//! The unwind rules for Go's code, which `.eh_frame` does not cover.

use memtrace_common::arch::{Cfa, Rule, Saved};

use super::program::GoProgram;
use super::table::GoFunction;
use crate::arch::operands;
use crate::eh_frame::KnownFunction;
use crate::elf::Elf;

/// Functions may share their tables, so a small file could describe more rows than memory holds.
const MAX_ROWS: usize = 1 << 23;
/// These leave a goroutine for the thread's own stack and do not come back, so that stack ends in them.
const LEAVERS: [&[u8]; 2] = [b"runtime.mcall", b"runtime.morestack"];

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
    // A frame begins with the caller's frame pointer. That alone leads back from another stack.
    let framed = |cfa, offset| Rule { bp: Saved(-2), bx: Saved::LOST, ..Rule::new(cfa, offset) };
    let rule = |bytes: i32| match bytes {
        0 => Rule::new(Cfa::SP, 8),
        _ if function.switches_stacks() => framed(Cfa::BP, 16),
        _ => framed(Cfa::SP, bytes.saturating_add(8)),
    };
    let mut rows = Vec::new();
    if function.name() == b"runtime.asmcgocall" {
        let bytes =
            elf.bytes_from(code.start).get(..(code.end - code.start) as usize).unwrap_or_default();
        for call in operands::cgo_calls(bytes, code.start) {
            let frame =
                function.frame_sizes().find(|(range, _)| range.contains(&call.instruction.start));
            let Some((_, frame_bytes @ 0..128)) = frame else { continue };
            let to_goroutine = Rule {
                extra: frame_bytes as u8 + 8,
                ..framed(Cfa::GOROUTINE, call.saved_at as i32)
            };
            rows.extend([
                (call.instruction.start, to_goroutine),
                (call.instruction.end, rule(frame_bytes)),
            ]);
        }
    }
    rows.extend(function.frame_sizes().map(|(range, bytes)| (range.start, rule(bytes))));
    rows
}
