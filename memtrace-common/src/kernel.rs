//! Facts about the running kernel, which userspace finds and the programs take as constants.
//! rustc cannot emit CO-RE relocations, so this is how one object fits every kernel.

use bytemuck::{Pod, Zeroable};

use crate::arch;

/// Declares a structure of offsets, together with the path of each field through the kernel's types.
macro_rules! offsets {
    ($(#[$doc:meta])* $name:ident; $($field:ident: $path:expr,)*) => {
        $(#[$doc])*
        #[repr(C)]
        #[derive(Clone, Copy, Pod, Zeroable)]
        pub struct $name {
            $(pub $field: u32,)*
        }

        impl $name {
            /// Asks `find` for each `struct.field`.
            pub fn resolve<E>(
                mut find: impl FnMut(&'static str) -> Result<u32, E>,
            ) -> Result<Self, E> {
                Ok(Self { $($field: find($path)?,)* })
            }
        }
    };
}

offsets! {
    /// Byte offsets of fields in the kernel's structures.
    Offsets;
    task_blocked: "task_struct.blocked",
    task_exit_code: "task_struct.exit_code",
    task_files: "task_struct.files",
    task_fs: "task_struct.fs",
    task_leader: "task_struct.group_leader",
    task_mm: "task_struct.mm",
    task_pid: "task_struct.thread_pid",
    task_signal: "task_struct.signal",
    task_signal_stack: "task_struct.sas_ss_sp",
    task_signal_stack_size: "task_struct.sas_ss_size",
    task_thread_pointer: arch::THREAD_POINTER_FIELD,
    task_utask: "task_struct.utask",
    pid_level: "pid.level",
    pid_numbers: "pid.numbers",
    pid_namespace_inode: "pid_namespace.ns.inum",
    signal_exit_code: "signal_struct.group_exit_code",
    signal_flags: "signal_struct.flags",
    signal_live: "signal_struct.live",
    signal_oom_mm: "signal_struct.oom_mm",
    mm_stack_start: "mm_struct.start_stack",
    utask_active: "uprobe_task.active_uprobe",
    utask_address: "uprobe_task.vaddr",
    utask_copy: "uprobe_task.xol_vaddr",
    utask_returns: "uprobe_task.return_instances",
    return_address: "return_instance.orig_ret_vaddr",
    return_next: "return_instance.next",
    return_slot: "return_instance.stack",
    files_table: "files_struct.fdt",
    table_files: "fdtable.fd",
    file_dentry: "file.f_path.dentry",
    file_inode: "file.f_inode",
    file_mount: "file.f_path.mnt",
    fs_root: "fs_struct.root.dentry",
    inode_number: "inode.i_ino",
    dentry_name: "dentry.d_name.name",
    dentry_parent: "dentry.d_parent",
    mount_parent: "mount.mnt_parent",
    mount_point: "mount.mnt_mountpoint",
    mount_root: "mount.mnt.mnt_root",
    mount_vfsmount: "mount.mnt",
}

offsets! {
    /// The offsets that only the programs on an address space's own tracepoints need.
    SpaceOffsets;
    mm_break: "mm_struct.brk",
    mm_data_pages: "mm_struct.data_vm",
    mm_tree: "mm_struct.mm_mt",
    cursor_tree: "ma_state.tree",
    cursor_first: "ma_state.index",
    cursor_last: "ma_state.last",
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Settings {
    pub offsets: Offsets,
    /// These are all 0 where those programs are not used.
    pub space: SpaceOffsets,
    /// The inode of the tracer's PID namespace, in which all process IDs are given; 0 for the
    /// initial one.
    pub pid_namespace: u32,
    /// Nonzero if user memory may be read from an interrupt that arrived in kernel mode.
    pub reads_in_interrupts: u32,
    pub page_bytes: u32,
    /// How many bits of a pointer to user memory are its address. Those above may hold a signature.
    pub address_bits: u32,
}

/// A kernel address as `%pS` prints it.
pub type SymbolText = [u8; 512];

/// Userspace's request for a few bytes of a process's memory.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Peek {
    pub address: u64,
    pub length: u64,
}

impl Peek {
    /// This limit is also a mask, by which the verifier can bound the length.
    pub const MAX_BYTES: usize = 7;
}
