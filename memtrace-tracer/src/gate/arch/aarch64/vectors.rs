//! A stopped thread's vector registers, as ptrace gives them and as a signal frame has them.

use anyhow::{Result, ensure};
use nix::errno::Errno;

use crate::model::Pid;
use crate::target::borrow::NotNow;

/// The numbers of the sets of registers, from `linux/elf.h`.
const NT_PRFPREG: usize = 2;
const NT_ARM_SVE: usize = 0x405;
const NT_ARM_SSVE: usize = 0x40b;
const NT_ARM_ZA: usize = 0x40c;

/// The numbers that begin the records of a signal frame, from `asm/sigcontext.h`.
const FPSIMD_MAGIC: u32 = 0x4650_8001;
const SVE_MAGIC: u32 = 0x5356_4501;

/// The 32 registers of 16 bytes come first, and then `FPSR` and `FPCR`.
const PLAIN_BYTES: usize = 32 * 16;
/// The sets of SVE and SME begin with a header of this size. So does the record of SVE.
const HEADER_BYTES: usize = 16;
/// Longer registers would not fit a plain signal frame. No processor has them.
const MAX_VECTOR_BYTES: usize = 64;
const MAX_SET_BYTES: usize = 4096;

pub(super) struct Vectors {
    plain: Vec<u8>,
    /// The whole set of SVE, if the thread has used that since its last system call.
    scalable: Option<Vec<u8>>,
}

impl Vectors {
    /// The size of the record of the plain registers, with the empty one that ends the list.
    pub(super) const LEAST_RECORD_BYTES: usize = 16 + PLAIN_BYTES + 16;

    /// Fails with [`NotNow`] while the thread uses SME, whose state is too large to keep.
    pub(super) fn of(thread: Pid) -> Result<Self> {
        // A processor without an extension has no such set.
        let [scalable, streaming, matrix] =
            [NT_ARM_SVE, NT_ARM_SSVE, NT_ARM_ZA].map(|set| read(thread, set).ok());
        let has_matrix = matrix.is_some_and(|set| half_word(&set, 0) > HEADER_BYTES);
        let scalable = scalable.filter(|set| is_in_use(set));
        let fits = scalable.as_ref().is_none_or(|set| vector_bytes(set) <= MAX_VECTOR_BYTES);
        ensure!(
            fits && !has_matrix && !streaming.is_some_and(|set| is_in_use(&set)),
            NotNow::TooManyRegisters
        );
        Ok(Self { plain: read(thread, NT_PRFPREG)?, scalable })
    }

    /// The records from which `rt_sigreturn` restores these registers.
    pub(super) fn records(&self) -> Vec<u8> {
        let record = |magic: u32, controls: &[u8], registers: &[u8]| {
            let size = (HEADER_BYTES + registers.len()).next_multiple_of(16);
            let mut record =
                [&magic.to_le_bytes(), &(size as u32).to_le_bytes(), controls, registers].concat();
            record.resize(size, 0);
            record
        };
        let mut records =
            record(FPSIMD_MAGIC, &self.plain[PLAIN_BYTES..][..8], &self.plain[..PLAIN_BYTES]);
        if let Some(set) = &self.scalable {
            // There are 32 vectors, and 17 predicates that have a bit for each byte of a vector.
            let length = vector_bytes(set);
            let registers = &set[HEADER_BYTES..][..32 * length + 17 * length / 8];
            records.extend(record(SVE_MAGIC, &(length as u64).to_le_bytes(), registers));
        }
        records.extend([0; 16]);
        records
    }

    /// A system call keeps the plain registers, so only those of SVE need restoring.
    pub(super) fn put_back(&self, thread: Pid) -> nix::Result<()> {
        let write =
            |mut set: Vec<u8>| transfer(libc::PTRACE_SETREGSET, thread, NT_ARM_SVE, &mut set);
        self.scalable.clone().map_or(Ok(()), write)
    }
}

fn half_word(set: &[u8], offset: usize) -> usize {
    set.get(offset..).and_then(|it| it.first_chunk()).map_or(0, |it| u16::from_le_bytes(*it).into())
}

/// This is the field `vl` of a `user_sve_header`.
fn vector_bytes(set: &[u8]) -> usize {
    half_word(set, 8)
}

/// Whether the header's flags have `SVE_PT_REGS_SVE`, and registers follow.
fn is_in_use(set: &[u8]) -> bool {
    half_word(set, 12) & 1 != 0 && half_word(set, 0) > HEADER_BYTES
}

fn read(thread: Pid, set: usize) -> nix::Result<Vec<u8>> {
    let mut bytes = vec![0; MAX_SET_BYTES];
    transfer(libc::PTRACE_GETREGSET, thread, set, &mut bytes).map(|()| bytes)
}

fn transfer(request: libc::c_uint, thread: Pid, set: usize, bytes: &mut [u8]) -> nix::Result<()> {
    let mut buffer = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    // SAFETY: the kernel keeps within the buffer, which outlives the call.
    Errno::result(unsafe { libc::ptrace(request, thread.0, set, &raw mut buffer) }).map(drop)
}
