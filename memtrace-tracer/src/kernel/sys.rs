//! The raw `bpf(2)` calls. aya has neither uprobe sessions nor batch operations,
//! so the programs are loaded and attached from here.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use aya_obj::generated::{
    BPF_F_NO_PREALLOC, BPF_F_SLEEPABLE, BPF_F_UPROBE_MULTI_RETURN, bpf_attr, bpf_cmd, bpf_insn,
    bpf_map_type, bpf_prog_info,
};
use memtrace_common::address::FileOffset;

use crate::model::Pid;

/// Values of the kernel's `enum bpf_attach_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum AttachType {
    Unspecified = 0,
    BtfTracepoint = 23,
    Iterator = 28,
    PerfEvent = 41,
    UprobeMulti = 48,
    UprobeSession = 57,
}

/// The kernel wants every byte that a command does not use to be zero.
fn blank() -> bpf_attr {
    // SAFETY: the union holds only integers.
    unsafe { std::mem::zeroed() }
}

/// # Safety
///
/// Every address that `command` reads from `attributes` must be valid for what the kernel does with it.
unsafe fn bpf(command: bpf_cmd, attributes: &mut bpf_attr) -> io::Result<RawFd> {
    let size = size_of::<bpf_attr>();
    // SAFETY: the caller vouches for the addresses, and the size is the union's own.
    match unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *attributes, size) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result as RawFd),
    }
}

/// # Safety
///
/// The rule of [`bpf`] holds, and `command` must return a new descriptor.
unsafe fn bpf_new_fd(command: bpf_cmd, attributes: &mut bpf_attr) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for the addresses, and that nothing else owns the descriptor.
    unsafe { bpf(command, attributes).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

fn raw(fd: BorrowedFd<'_>) -> u32 {
    fd.as_raw_fd() as u32
}

fn address<T: ?Sized>(value: *const T) -> u64 {
    value.cast::<u8>().expose_provenance() as u64
}

pub(super) fn load_btf(btf: &[u8]) -> io::Result<OwnedFd> {
    let mut attributes = blank();
    attributes.__bindgen_anon_7.btf = address(btf);
    attributes.__bindgen_anon_7.btf_size = btf.len() as u32;
    // SAFETY: the one buffer comes with its length.
    unsafe { bpf_new_fd(bpf_cmd::BPF_BTF_LOAD, &mut attributes) }
}

pub(super) struct ProgramImage<'a> {
    pub(super) name: &'a str,
    pub(super) program_type: u32,
    pub(super) attach_type: AttachType,
    pub(super) attach_btf_id: u32,
    pub(super) may_sleep: bool,
    pub(super) instructions: &'a [bpf_insn],
    pub(super) license: &'a CStr,
    pub(super) btf: BorrowedFd<'a>,
    /// These are records of eight bytes, which the verifier needs for callbacks.
    pub(super) function_info: &'a [u8],
}

/// The verifier explains itself in `log`, unless that is empty.
pub(super) fn load_program(image: &ProgramImage<'_>, log: &mut [u8]) -> io::Result<OwnedFd> {
    let mut attributes = blank();
    // SAFETY: zeros are a valid value of every member of the union.
    let load = unsafe { &mut attributes.__bindgen_anon_3 };
    load.prog_type = image.program_type;
    load.prog_flags = if image.may_sleep { BPF_F_SLEEPABLE } else { 0 };
    load.prog_name[..15].iter_mut().zip(image.name.bytes()).for_each(|(to, byte)| *to = byte as _);
    (load.insns, load.insn_cnt) = (address(image.instructions), image.instructions.len() as u32);
    load.license = address(image.license.as_ptr());
    (load.expected_attach_type, load.attach_btf_id) =
        (image.attach_type as u32, image.attach_btf_id);
    (load.prog_btf_fd, load.func_info) = (raw(image.btf), address(image.function_info));
    (load.func_info_rec_size, load.func_info_cnt) = (8, image.function_info.len() as u32 / 8);
    if !log.is_empty() {
        (load.log_level, load.log_size) = (1, log.len() as u32);
        load.log_buf = address(log.as_mut_ptr());
    }
    // SAFETY: each buffer comes with its length, and the license is a C string.
    unsafe { bpf_new_fd(bpf_cmd::BPF_PROG_LOAD, &mut attributes) }
}

/// A BTF tracepoint's program knows its tracepoint already, and takes no name.
pub(super) fn link_tracepoint(program: BorrowedFd<'_>, name: Option<&CStr>) -> io::Result<OwnedFd> {
    let mut attributes = blank();
    attributes.raw_tracepoint.name = name.map_or(0, |name| address(name.as_ptr()));
    attributes.raw_tracepoint.prog_fd = raw(program);
    // SAFETY: the name is a C string, or null.
    unsafe { bpf_new_fd(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, &mut attributes) }
}

/// How often the kernel has skipped a program because an earlier run was unfinished on the same CPU.
pub(super) fn skipped_runs(program: BorrowedFd<'_>) -> io::Result<u64> {
    // SAFETY: the structure holds only integers, and with zeros it asks for no buffers to be filled.
    let mut info: bpf_prog_info = unsafe { std::mem::zeroed() };
    let mut attributes = blank();
    attributes.info.bpf_fd = raw(program);
    attributes.info.info_len = size_of_val(&info) as u32;
    attributes.info.info = address(&raw mut info);
    // SAFETY: the one buffer comes with its length.
    unsafe { bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &mut attributes) }.map(|_| info.recursion_misses)
}

/// Runs a raw tracepoint's program on this thread.
pub(super) fn run_once(program: BorrowedFd<'_>, arguments: &[u64]) -> io::Result<()> {
    let mut attributes = blank();
    attributes.test.prog_fd = raw(program);
    attributes.test.ctx_in = address(arguments);
    attributes.test.ctx_size_in = size_of_val(arguments) as u32;
    // SAFETY: the context comes with its size.
    unsafe { bpf(bpf_cmd::BPF_PROG_TEST_RUN, &mut attributes) }.map(drop)
}

pub(super) fn link_perf_event(
    program: BorrowedFd<'_>,
    event: BorrowedFd<'_>,
    cookie: u64,
) -> io::Result<OwnedFd> {
    let mut attributes = blank();
    attributes.link_create.__bindgen_anon_1.prog_fd = raw(program);
    attributes.link_create.__bindgen_anon_2.target_fd = raw(event);
    attributes.link_create.attach_type = AttachType::PerfEvent as u32;
    attributes.link_create.__bindgen_anon_3.perf_event.bpf_cookie = cookie;
    // SAFETY: the attributes hold no addresses.
    unsafe { bpf_new_fd(bpf_cmd::BPF_LINK_CREATE, &mut attributes) }
}

/// Links many uprobes at once, each given by its place and its cookie.
pub(super) fn link_uprobes(
    program: BorrowedFd<'_>,
    attach_type: AttachType,
    path: &CStr,
    probes: &[(FileOffset, u64)],
    on_return: bool,
    pid: Pid,
) -> io::Result<OwnedFd> {
    let (offsets, cookies): (Vec<u64>, Vec<u64>) =
        probes.iter().map(|&(offset, cookie)| (offset.0, cookie)).unzip();
    let mut attributes = blank();
    attributes.link_create.__bindgen_anon_1.prog_fd = raw(program);
    attributes.link_create.attach_type = attach_type as u32;
    // SAFETY: zeros are a valid value of every member of the union.
    let uprobes = unsafe { &mut attributes.link_create.__bindgen_anon_3.uprobe_multi };
    (uprobes.path, uprobes.pid) = (address(path.as_ptr()), pid.0);
    (uprobes.offsets, uprobes.cookies) = (address(offsets.as_ptr()), address(cookies.as_ptr()));
    uprobes.cnt = probes.len() as u32;
    uprobes.flags = if on_return { BPF_F_UPROBE_MULTI_RETURN } else { 0 };
    // SAFETY: the path is a C string, and both arrays have the length given.
    unsafe { bpf_new_fd(bpf_cmd::BPF_LINK_CREATE, &mut attributes) }
}

/// Runs an iterator's program on each thread of a process. The result reads what the program writes.
pub(super) fn iterate_threads(program: BorrowedFd<'_>, pid: Pid) -> io::Result<File> {
    // This is the `task` member of a `union bpf_iter_link_info`: a thread, a process, and a pidfd.
    let scope = [0, pid.0, 0];
    let mut attributes = blank();
    attributes.link_create.__bindgen_anon_1.prog_fd = raw(program);
    attributes.link_create.attach_type = AttachType::Iterator as u32;
    attributes.link_create.__bindgen_anon_3.__bindgen_anon_1.iter_info = address(&scope);
    attributes.link_create.__bindgen_anon_3.__bindgen_anon_1.iter_info_len =
        size_of_val(&scope) as u32;
    // SAFETY: the one buffer comes with its length.
    let link = unsafe { bpf_new_fd(bpf_cmd::BPF_LINK_CREATE, &mut attributes)? };
    let mut attributes = blank();
    attributes.iter_create.link_fd = raw(link.as_fd());
    // SAFETY: the attributes hold no addresses.
    unsafe { bpf_new_fd(bpf_cmd::BPF_ITER_CREATE, &mut attributes) }.map(File::from)
}

/// The types of a map's keys and values, by their numbers in `btf`.
pub(super) struct MapTypes {
    pub(super) btf: OwnedFd,
    pub(super) key: u32,
    pub(super) value: u32,
}

/// Creates a hash map whose entries are allocated as they come.
pub(super) fn create_hash<K, V>(entries: u32, types: &MapTypes) -> io::Result<OwnedFd> {
    let mut attributes = blank();
    // SAFETY: zeros are a valid value of every member of the union.
    let create = unsafe { &mut attributes.__bindgen_anon_1 };
    (create.map_type, create.map_flags) =
        (bpf_map_type::BPF_MAP_TYPE_HASH as u32, BPF_F_NO_PREALLOC);
    (create.key_size, create.value_size) = (size_of::<K>() as u32, size_of::<V>() as u32);
    create.max_entries = entries;
    create.btf_fd = raw(types.btf.as_fd());
    (create.btf_key_type_id, create.btf_value_type_id) = (types.key, types.value);
    // SAFETY: the attributes hold no addresses.
    unsafe { bpf_new_fd(bpf_cmd::BPF_MAP_CREATE, &mut attributes) }
}

/// Creates an array of one element: a number, or with `inner`, a map like it.
pub(super) fn create_cell(inner: Option<BorrowedFd<'_>>) -> io::Result<OwnedFd> {
    let map_type = match inner {
        Some(_) => bpf_map_type::BPF_MAP_TYPE_ARRAY_OF_MAPS,
        None => bpf_map_type::BPF_MAP_TYPE_ARRAY,
    };
    let mut attributes = blank();
    // SAFETY: zeros are a valid value of every member of the union.
    let create = unsafe { &mut attributes.__bindgen_anon_1 };
    (create.map_type, create.inner_map_fd) = (map_type as u32, inner.map_or(0, raw));
    (create.key_size, create.value_size, create.max_entries) = (4, 4, 1);
    // SAFETY: the attributes hold no addresses.
    unsafe { bpf_new_fd(bpf_cmd::BPF_MAP_CREATE, &mut attributes) }
}

/// Looks up, updates or deletes one element.
///
/// # Safety
///
/// `key`, and `value` unless the command takes none, must point to what the map holds.
pub(super) unsafe fn map_element<K, V>(
    command: bpf_cmd,
    map: BorrowedFd<'_>,
    key: &K,
    value: *const V,
    flags: u32,
) -> io::Result<()> {
    let mut attributes = blank();
    attributes.__bindgen_anon_2.map_fd = raw(map);
    attributes.__bindgen_anon_2.key = address(key);
    attributes.__bindgen_anon_2.__bindgen_anon_1.value = address(value);
    attributes.__bindgen_anon_2.flags = flags.into();
    // SAFETY: the caller vouches for the key and the value.
    unsafe { bpf(command, &mut attributes) }.map(drop)
}

/// Reads a hash map from `position` on, and advances that. Returns how many entries were read, and
/// whether they were the last.
///
/// # Safety
///
/// `K` and `V` must be the map's types, and the slices equally long.
pub(super) unsafe fn map_batch<K, V>(
    command: bpf_cmd,
    map: BorrowedFd<'_>,
    position: &mut u32,
    keys: &mut [K],
    values: &mut [V],
) -> io::Result<(usize, bool)> {
    let (position, mut attributes) = (address(&raw mut *position), blank());
    // SAFETY: zeros are a valid value of every member of the union.
    let batch = unsafe { &mut attributes.batch };
    (batch.map_fd, batch.in_batch, batch.out_batch) = (raw(map), position, position);
    (batch.keys, batch.values) = (address(keys.as_mut_ptr()), address(values.as_mut_ptr()));
    batch.count = keys.len() as u32;
    // SAFETY: the caller vouches for the slices, and a hash map's position is one 32-bit bucket number.
    let is_last = match unsafe { bpf(command, &mut attributes) } {
        Ok(_) => false,
        Err(error) if error.kind() == io::ErrorKind::NotFound => true,
        Err(error) => return Err(error),
    };
    // SAFETY: the kernel has left the number of entries in this integer.
    Ok((unsafe { attributes.batch.count } as usize, is_last))
}
