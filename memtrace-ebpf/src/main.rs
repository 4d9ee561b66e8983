//! The programs that run in the kernel. `cargo xtask ebpf` compiles them.
//!
//! The verifier of Linux 6.1 sets the rules: no panics, constant loop bounds, 512 bytes of stack
//! for all frames together, and loop state in map values, since it does not notice a `bpf_loop`
//! callback changing the stack.

#![no_std]
#![no_main]

mod arch;
mod changes;
mod code;
mod cpu;
mod heap;
mod life;
mod mapping;
mod maps;
mod peek;
mod ring;
mod settings;
mod signal_stack;
mod spare;
mod stack;
mod task;
mod thread;
mod trace;
mod visit;

use aya_ebpf::helpers::generated::{
    bpf_get_attach_cookie, bpf_get_func_ip, bpf_snprintf, bpf_tail_call,
};
use memtrace_common::kernel::SymbolText;
use memtrace_common::probe::{Probe, Role};

use crate::arch::pt_regs;
use crate::spare::Runner;
use crate::task::{Task, context_pointer};
use crate::trace::Trace;
use crate::visit::ThreadVisit;

/// Declares a program. aya's macros would discard the return value, which a session needs.
macro_rules! program {
    ($(#[$doc:meta])* $section:literal, fn $name:ident($context:ident: $type:ty) $body:block) => {
        $(#[$doc])*
        #[unsafe(no_mangle)]
        #[unsafe(link_section = $section)]
        extern "C" fn $name($context: &$type) -> u32 $body
    };
}

#[inline(always)]
fn probe_of(registers: &pt_regs) -> Probe {
    // SAFETY: `registers` is the program's context.
    Probe::from_cookie(unsafe { bpf_get_attach_cookie(context_pointer(registers)) })
}

/// Keeps the kernel from giving a program a stack of its own for each CPU, as it does from Linux 6.13 on.
///
/// A uprobe's program can be preempted, and nothing keeps another thread from running it meanwhile. Two
/// runs would then share that stack, and follow each other's pointers until the kernel crashed.
/// `check_max_stack_depth` gives none to a program that has a tail call, even one that is never reached.
#[inline(always)]
fn keep_to_thread_stack() {
    if settings::setting!(page_bytes) == 0 {
        // SAFETY: the verifier knows that a page has a size, and removes this call.
        unsafe { bpf_tail_call(core::ptr::null_mut(), core::ptr::null_mut(), 0) };
    }
}

program! {
    /// Any probe or return probe on an allocator.
    "uprobe", fn probe(registers: pt_regs) {
        keep_to_thread_stack();
        heap::hit(probe_of(registers), registers);
        0
    }
}

program! {
    /// Both ends of a call. Returning 1 from the entry spares the call its return probe.
    "uprobe", fn session(registers: pt_regs) {
        keep_to_thread_stack();
        let mut probe = probe_of(registers);
        // SAFETY: `registers` is the program's context.
        if unsafe { bpf_get_func_ip(context_pointer(registers)) } != arch::pc(registers) {
            probe.role = Role::RETURNED;
        } else if Trace::in_slot(probe.slot).is_none_or(|trace| trace.state.sessions_retired.get() != 0) {
            return 1;
        }
        u32::from(heap::hit(probe, registers).is_none())
    }
}

program! {
    "perf_event", fn cpu_sample(registers: pt_regs) {
        cpu::sample(registers);
        0
    }
}

/// The arguments of the `sys_exit` tracepoint.
#[repr(C)]
struct SyscallExit {
    registers: &'static pt_regs,
    result: u64,
}

program! {
    "tp_btf/sys_exit", fn syscall_exit(exit: SyscallExit) {
        mapping::syscall_exit(exit.registers, &exit.result);
        0
    }
}

/// Declares a tracepoint's program, and the spare that stands in for it.
macro_rules! program_with_spare {
    ($section:literal, fn $first:ident, $spare:ident($runner:ident, $context:ident: $type:ty) $body:block) => {
        program!(
            $section,
            fn $first($context: $type) {
                let $runner = Runner::First;
                $body;
                0
            }
        );
        program!(
            $section,
            fn $spare($context: $type) {
                let $runner = Runner::Spare;
                $body;
                0
            }
        );
    };
}

program! {
    "raw_tp/vm_unmapped_area", fn space_search(start: u64) {
        mapping::effects::searched(*start);
        0
    }
}

program! {
    "raw_tp/ma_write", fn space_store(caller_cursor_pivot_and_entry: [u64; 4]) {
        mapping::effects::storing(caller_cursor_pivot_and_entry[1], caller_cursor_pivot_and_entry[3]);
        0
    }
}

program_with_spare! {
    "raw_tp/mmap_lock_released", fn space_unlock, unlock_spare(runner, space_and_write: [u64; 2]) {
        mapping::effects::unlocking(runner, space_and_write[0], space_and_write[1] != 0)
    }
}

program_with_spare! {
    "raw_tp/sched_process_fork", fn process_fork, fork_spare(runner, parent_and_child: [Task; 2]) {
        life::forked(runner, parent_and_child[1])
    }
}

program_with_spare! {
    "raw_tp/sched_process_exec", fn process_exec, exec_spare(runner, _arguments: [Task; 1]) {
        life::executed(runner)
    }
}

program! {
    "raw_tp/sched_process_exit", fn thread_exit(_arguments: [Task; 1]) {
        life::thread_exited();
        0
    }
}

program! {
    "raw_tp/sched_process_fork", fn announce_fork(parent_and_child: [Task; 2]) {
        life::announce(parent_and_child[1]);
        0
    }
}

program! {
    /// An exec renames too.
    "raw_tp/task_rename", fn announce_name(arguments: [Task; 1]) {
        life::announce(arguments[0]);
        0
    }
}

program! {
    "raw_tp/cgroup_attach_task", fn announce_cgroup(cgroup_path_and_task: [Task; 3]) {
        life::announce(cgroup_path_and_task[2]);
        0
    }
}

program! {
    "iter/task", fn signal_stacks(visit: ThreadVisit) {
        signal_stack::visit(visit);
        0
    }
}

program! {
    /// This program may sleep, since a page may have to be read in.
    "iter.s/task", fn peek_memory(visit: ThreadVisit) {
        peek::visit(visit);
        0
    }
}

program! {
    /// This program is attached to nothing. Userspace runs it, and reads the answer.
    "raw_tp/none", fn name_address(argument: u64) {
        if let Some(text) = maps::SYMBOL.get_ptr_mut(0) {
            let (size, mut address) = (size_of::<SymbolText>() as u32, *argument);
            // SAFETY: `text` has that size, and the format takes one argument of eight bytes.
            unsafe { bpf_snprintf(text.cast(), size, c"%pS".as_ptr().cast(), &raw mut address, 8) };
        }
        0
    }
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // This is never linked in, since the verifier would reject a program that could get here.
    loop {}
}
