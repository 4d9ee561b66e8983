//! Reads a few bytes of a process's code through BPF, as the probes read its stack.
//!
//! Under Yama's `ptrace_scope` 3 nobody may open `/proc/PID/mem`. But before direct probes go on a
//! process that has had a gate, memtrace must know whether the gate's jumps are still in its code.

use std::io::Read;
use std::os::fd::AsFd;
use std::sync::OnceLock;

use anyhow::Result;
use memtrace_common::address::Address;

use super::layout::Layout;
use super::sys;
use crate::model::Pid;

/// The numbers of two helpers, from the kernel's `enum bpf_func_id`.
const SEQ_WRITE: u32 = 127;
const COPY_FROM_USER_TASK: u32 = 191;

/// The opcodes that the program needs, all on 64 bits.
const LOAD: u64 = 0x79;
const LOAD_WIDE_CONSTANT: u64 = 0x18;
const MOVE: u64 = 0xbf;
const MOVE_CONSTANT: u64 = 0xb7;
const ADD_CONSTANT: u64 = 0x07;
const SKIP_IF_EQUAL: u64 = 0x15;
const SKIP_UNLESS_EQUAL: u64 = 0x55;
const CALL: u64 = 0x85;
const EXIT: u64 = 0x95;

/// The program has room for this many bytes on its stack.
const MAX_BYTES: u32 = 8;

/// Whether the process has the `expected` bytes, at most eight, at `address`.
pub(crate) fn code_holds(pid: Pid, address: Address, expected: &[u8]) -> Result<bool> {
    static ITERATOR_TYPE: OnceLock<u32> = OnceLock::new();
    let iterator_type = match ITERATOR_TYPE.get() {
        Some(&known) => known,
        None => {
            let found = Layout::read()?.task_iterator_type;
            *ITERATOR_TYPE.get_or_init(|| found)
        }
    };
    let code = program(address, MAX_BYTES.min(expected.len() as u32));
    let instructions = aya_obj::copy_instructions(bytemuck::cast_slice(&code))?;
    let program = sys::load_sleepable_iterator(&instructions, iterator_type)?;
    // Every live thread gives the same bytes, and none gives any if the address is not mapped.
    let mut found = Vec::new();
    sys::iterate_threads(program.as_fd(), pid)?.read_to_end(&mut found)?;
    Ok(found.starts_with(expected))
}

/// A task iterator that writes out `length` bytes of each task's memory. Its context holds a pointer
/// to the iteration's state, which begins with the output, and then the task.
fn program(Address(address): Address, length: u32) -> [u64; 19] {
    let step = |opcode: u64, target: u64, source: u64, offset: u16, constant: u32| {
        opcode | target << 8 | source << 12 | u64::from(offset) << 16 | u64::from(constant) << 32
    };
    let buffer = MAX_BYTES.wrapping_neg();
    [
        step(MOVE, 6, 1, 0, 0),
        step(LOAD, 4, 6, 8, 0),
        // The last call of an iteration has no task.
        step(SKIP_IF_EQUAL, 4, 0, 14, 0),
        // bpf_copy_from_user_task(buffer, length, address, task, 0)
        step(MOVE, 7, 10, 0, 0),
        step(ADD_CONSTANT, 7, 0, 0, buffer),
        step(MOVE, 1, 7, 0, 0),
        step(MOVE_CONSTANT, 2, 0, 0, length),
        step(LOAD_WIDE_CONSTANT, 3, 0, 0, address as u32),
        step(0, 0, 0, 0, (address >> 32) as u32),
        step(MOVE_CONSTANT, 5, 0, 0, 0),
        step(CALL, 0, 0, 0, COPY_FROM_USER_TASK),
        step(SKIP_UNLESS_EQUAL, 0, 0, 5, 0),
        // bpf_seq_write(output, buffer, length)
        step(LOAD, 1, 6, 0, 0),
        step(LOAD, 1, 1, 0, 0),
        step(MOVE, 2, 7, 0, 0),
        step(MOVE_CONSTANT, 3, 0, 0, length),
        step(CALL, 0, 0, 0, SEQ_WRITE),
        step(MOVE_CONSTANT, 0, 0, 0, 0),
        step(EXIT, 0, 0, 0, 0),
    ]
}
