//! The size of a page, which differs between kernels on some processors.

pub(crate) fn page_bytes() -> u64 {
    rustix::param::page_size() as u64
}
