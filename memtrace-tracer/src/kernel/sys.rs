//! The raw `bpf(2)` and `perf_event_open(2)` calls. aya has neither multi-uprobe links nor batch
//! operations, so the programs are loaded and attached from here.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use aya_obj::generated::{bpf_cmd, bpf_insn, bpf_map_type};
use perf_event_open_sys::bindings::{PERF_FLAG_FD_CLOEXEC, perf_event_attr};

use crate::process::Pid;

/// Values of the kernel's `enum bpf_attach_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum AttachType {
    Unspecified = 0,
    BtfTracepoint = 23,
    PerfEvent = 41,
    UprobeMulti = 48,
    UprobeSession = 57,
}

/// # Safety
///
/// `attributes` must have the layout that `command` expects, with no padding, and every address in
/// it must be valid for what the kernel does with it.
unsafe fn bpf<T>(command: bpf_cmd, attributes: &mut T) -> io::Result<RawFd> {
    // SAFETY: the caller's promise.
    match unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *attributes, size_of::<T>()) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result as RawFd),
    }
}

/// # Safety
///
/// As for [`bpf`], and `command` must return a new descriptor.
unsafe fn bpf_new_fd<T>(command: bpf_cmd, attributes: &mut T) -> io::Result<OwnedFd> {
    // SAFETY: the caller's promise.
    unsafe { bpf(command, attributes).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

fn raw(fd: BorrowedFd<'_>) -> u64 {
    fd.as_raw_fd() as u64
}

/// Two 32-bit fields in a row. With this, every attribute block is an array of words.
fn pair(first: impl TryInto<u32>, second: impl TryInto<u32>) -> u64 {
    let word = |field: Option<u32>| u64::from(field.unwrap_or(u32::MAX));
    word(first.try_into().ok()) | word(second.try_into().ok()) << 32
}

fn address<T: ?Sized>(value: *const T) -> u64 {
    value.cast::<u8>().expose_provenance() as u64
}

pub(super) fn load_btf(btf: &[u8]) -> io::Result<OwnedFd> {
    // SAFETY: the data, no log, and the data's size.
    unsafe { bpf_new_fd(bpf_cmd::BPF_BTF_LOAD, &mut [address(btf), 0, pair(btf.len(), 0)]) }
}

pub(super) struct ProgramImage<'a> {
    pub(super) name: &'a str,
    pub(super) program_type: u32,
    pub(super) attach_type: AttachType,
    pub(super) attach_btf_id: u32,
    pub(super) instructions: &'a [bpf_insn],
    pub(super) license: &'a CStr,
    pub(super) btf: BorrowedFd<'a>,
    /// Records of eight bytes, which the verifier needs for callbacks.
    pub(super) function_info: &'a [u8],
}

/// The verifier explains itself in `log`, unless that is empty.
pub(super) fn load_program(image: &ProgramImage<'_>, log: &mut [u8]) -> io::Result<OwnedFd> {
    let mut name = [0_u8; 16];
    name.iter_mut().zip(image.name.bytes().take(15)).for_each(|(to, byte)| *to = byte);
    let name: [u64; 2] = bytemuck::cast(name);
    let has_log = !log.is_empty();
    let mut attributes = [
        pair(image.program_type, image.instructions.len()),
        address(image.instructions),
        address(image.license.as_ptr()),
        pair(has_log, log.len()),
        if has_log { address(log.as_mut_ptr()) } else { 0 },
        0,
        name[0],
        name[1],
        pair(0, image.attach_type as u32),
        pair(raw(image.btf), 8),
        address(image.function_info),
        pair(image.function_info.len() / 8, 0),
        0,
        pair(0, image.attach_btf_id),
    ];
    // SAFETY: the fields are in `BPF_PROG_LOAD`'s order, and each buffer comes with its length.
    unsafe { bpf_new_fd(bpf_cmd::BPF_PROG_LOAD, &mut attributes) }
}

/// A BTF tracepoint's program knows its tracepoint already, and takes no name.
pub(super) fn link_tracepoint(program: BorrowedFd<'_>, name: Option<&CStr>) -> io::Result<OwnedFd> {
    let mut attributes = [name.map_or(0, |name| address(name.as_ptr())), raw(program)];
    // SAFETY: a string or null, and a program.
    unsafe { bpf_new_fd(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, &mut attributes) }
}

/// Runs a raw tracepoint's program on this thread.
pub(super) fn run_once(program: BorrowedFd<'_>, arguments: &[u64]) -> io::Result<()> {
    let size = pair(size_of_val(arguments), 0);
    let mut attributes = [raw(program), 0, 0, 0, 0, size, address(arguments), 0, 0, 0];
    // SAFETY: `BPF_PROG_TEST_RUN`'s fields, with no data, and a context that comes with its size.
    unsafe { bpf(bpf_cmd::BPF_PROG_TEST_RUN, &mut attributes) }.map(drop)
}

pub(super) fn link_perf_event(
    program: BorrowedFd<'_>,
    event: BorrowedFd<'_>,
    cookie: u64,
) -> io::Result<OwnedFd> {
    let mut attributes = [pair(raw(program), raw(event)), AttachType::PerfEvent as u64, cookie];
    // SAFETY: `BPF_LINK_CREATE`'s fields for a perf event, with no addresses.
    unsafe { bpf_new_fd(bpf_cmd::BPF_LINK_CREATE, &mut attributes) }
}

/// Links many uprobes at once, each a file offset and a cookie.
pub(super) fn link_uprobes(
    program: BorrowedFd<'_>,
    attach_type: AttachType,
    path: &CStr,
    probes: &[(u64, u64)],
    on_return: bool,
    pid: Pid,
) -> io::Result<OwnedFd> {
    let (offsets, cookies): (Vec<u64>, Vec<u64>) = probes.iter().copied().unzip();
    let mut attributes = [
        raw(program),
        attach_type as u64,
        address(path.as_ptr()),
        address(offsets.as_ptr()),
        0,
        address(cookies.as_ptr()),
        pair(probes.len(), on_return),
        pid.0.into(),
    ];
    // SAFETY: `BPF_LINK_CREATE`'s fields for uprobes; both arrays have the length given.
    unsafe { bpf_new_fd(bpf_cmd::BPF_LINK_CREATE, &mut attributes) }
}

/// Opens an event on one thread, wherever it runs. A `uprobe_path` goes in the attributes.
pub(super) fn open_perf_event(
    mut attributes: perf_event_attr,
    uprobe_path: Option<&CStr>,
    thread: Pid,
) -> io::Result<OwnedFd> {
    attributes.size = size_of::<perf_event_attr>() as u32;
    attributes.config1 = uprobe_path.map_or(0, |path| address(path.as_ptr()));
    let flags = PERF_FLAG_FD_CLOEXEC.into();
    // SAFETY: the attributes state their own size, and their one address is a live string.
    match unsafe {
        perf_event_open_sys::perf_event_open(&mut attributes, thread.0 as i32, -1, -1, flags)
    } {
        ..0 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new.
        fd => Ok(unsafe { OwnedFd::from_raw_fd(fd) }),
    }
}

/// Creates an array of one element: a number, or with `inner`, a map like it.
pub(super) fn create_cell(inner: Option<BorrowedFd<'_>>) -> io::Result<OwnedFd> {
    let map_type = match inner {
        Some(_) => bpf_map_type::BPF_MAP_TYPE_ARRAY_OF_MAPS,
        None => bpf_map_type::BPF_MAP_TYPE_ARRAY,
    };
    let mut attributes = [pair(map_type as u32, 4), pair(4, 1), pair(0, inner.map_or(0, raw))];
    // SAFETY: `BPF_MAP_CREATE`'s first fields, with no addresses.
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
    // SAFETY: the caller's promise.
    unsafe { bpf(command, &mut [raw(map), address(key), address(value), flags.into()]) }.map(drop)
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
    let position = address(&raw mut *position);
    let mut attributes = [
        position,
        position,
        address(keys.as_mut_ptr()),
        address(values.as_mut_ptr()),
        pair(keys.len(), raw(map)),
    ];
    // SAFETY: the caller's promise; a hash map's position is one 32-bit bucket number.
    let is_last = match unsafe { bpf(command, &mut attributes) } {
        Ok(_) => false,
        Err(error) if error.kind() == io::ErrorKind::NotFound => true,
        Err(error) => return Err(error),
    };
    Ok((attributes[4] as u32 as usize, is_last))
}
