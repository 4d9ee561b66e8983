//! Reads a Go program's table from bytes that are the fuzzer's.

use super::table::{Place, Table, magic};
use crate::machine::Machine;

/// The table's header comes first. Returns the number of functions that have a line and an inlined call.
pub fn fuzz_go_table(bytes: &[u8]) -> usize {
    let table = Table::new(bytes, Place { header: 0, trees: Some(0), text: 0x1000 });
    let whole = table.functions().filter_map(|function| {
        let start = function.code().start;
        let _ = (function.name(), function.frame_sizes().count(), table.function_at(start));
        let address = function.first_inlined().unwrap_or(start);
        let (file, line) = (function.file_at(address), function.line_at(address));
        function.inlined_at(address).zip(file).zip(line)
    });
    whole.count()
}

/// A table of one function, in which every part lies at the same few bytes.
pub fn go_table_seed() -> Vec<u8> {
    let header: [u64; 9] =
        [u64::from_le_bytes(magic(Machine::X86_64)), 1, 1, 0, 72, 72, 72, 72, 96];
    // After a zero comes a table that gives 16 bytes of code the value 0, and then an inlined call.
    let shared: [u32; 6] = [0, 0x1002, 0, 0, 0, 0];
    let index: [u32; 4] = [0, 16, 16, 0];
    let function: [u32; 18] = [0, 0, 0, 0, 4, 4, 4, 3, 0, 0, 4 << 24, 0, 0, 4, 0, 0, 0, 80];
    [
        bytemuck::cast_slice(&header),
        bytemuck::cast_slice(&[&shared[..], &index, &function].concat()),
    ]
    .concat()
}
