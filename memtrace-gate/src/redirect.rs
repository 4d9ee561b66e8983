//! What a gate must do for CPython's allocator, which is called through a `PyMemAllocatorEx`: a context,
//! and then pointers to `malloc`, `calloc`, `realloc` and `free`. Each takes that context first.

use bytemuck::{Pod, Zeroable};
use memtrace_common::address::Address;

use crate::{GatedFunction, Operation, Prologue};

/// The table of one of the interpreter's domains, with the functions that it has without a gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AllocatorTable {
    pub address: Address,
    pub functions: [Address; 4],
}

/// One pointer that leads to a stub in place of its function.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Redirect {
    pub table: Address,
    /// The position of the function among the table's four.
    pub index: u64,
    pub original: Address,
    pub stub: Address,
}

/// Each redirect, which has no stub yet, with what that stub must do. Those that free come first.
pub(crate) fn plan(
    tables: &[AllocatorTable],
    largest: Option<u32>,
) -> impl Iterator<Item = (Redirect, GatedFunction)> {
    let signatures = [
        (3, Operation::Free, 0, None),
        (2, Operation::Resize, 2, None),
        (1, Operation::Allocate, 1, Some(2)),
        (0, Operation::Allocate, 1, None),
    ];
    signatures.into_iter().flat_map(move |(index, operation, size, count)| {
        tables.iter().map(move |table| {
            let original = table.functions[index];
            // The context is null, so it passes for no private heap.
            let function = GatedFunction {
                prologue: Prologue::untouched(original.0),
                operation,
                size,
                count,
                is_in_heap: true,
                jumps_to_another: false,
                is_in_words: false,
                largest,
            };
            (
                Redirect { table: table.address, index: index as u64, original, stub: Address(0) },
                function,
            )
        })
    })
}
