//! Keeps a file that shrinks while we have it mapped from killing us.
//!
//! A target may overwrite its own libraries at any time, and reading a mapping past the new end of
//! the file raises SIGBUS. The handler puts zeros there, which any parser treats as damage.

use std::ffi::c_void;

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

const PAGE_BYTES: usize = 4096;

pub(crate) fn survive_truncated_files() -> nix::Result<()> {
    let action =
        SigAction::new(SigHandler::SigAction(on_bus_error), SaFlags::SA_ONSTACK, SigSet::empty());
    // SAFETY: the handler makes only raw system calls.
    unsafe { sigaction(Signal::SIGBUS, &action) }.map(drop)
}

extern "C" fn on_bus_error(signal: i32, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`. The page that is replaced has nothing behind it
    // any more, so no data is lost.
    unsafe {
        let page = (*info).si_addr().map_addr(|address| address & !(PAGE_BYTES - 1));
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        if (*info).si_code != libc::BUS_ADRERR
            || libc::mmap(page, PAGE_BYTES, libc::PROT_READ, flags, -1, 0) == libc::MAP_FAILED
        {
            libc::signal(signal, libc::SIG_DFL);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn the_lost_end_of_a_mapped_file_reads_as_zeros() {
        survive_truncated_files().unwrap();
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&[7; 3 * PAGE_BYTES]).unwrap();
        let mapping = memmap2::MmapRaw::map_raw(&file).unwrap();
        file.set_len(PAGE_BYTES as u64).unwrap();
        // SAFETY: both bytes lie inside the mapping.
        let read = |offset| unsafe { mapping.as_ptr().add(offset).read_volatile() };
        assert_eq!([read(0), read(2 * PAGE_BYTES)], [7, 0]);
    }
}
