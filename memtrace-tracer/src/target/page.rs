//! The size of a page, which differs between kernels on some processors.

pub(crate) fn page_bytes() -> u64 {
    rustix::param::page_size() as u64
}

/// A transparent huge page takes the place of one table of pages, whose entries have 8 bytes. With pages of 4, 16
/// and 64 KiB, that makes 2, 32 and 512 MiB.
pub(crate) fn huge_page_bytes() -> u64 {
    page_bytes() / 8 * page_bytes()
}
