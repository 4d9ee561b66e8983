//! The facts about the running kernel that userspace fills in before it loads the programs.

use core::mem::MaybeUninit;

use aya_ebpf::Global;
use memtrace_common::kernel::Settings;

#[unsafe(no_mangle)]
pub(crate) static SETTINGS: Global<MaybeUninit<Settings>> = Global::new(MaybeUninit::zeroed());

/// Reads one field of the settings. The verifier sees a constant.
macro_rules! setting {
    ($($field:ident).+) => {{
        let settings = (&raw const $crate::settings::SETTINGS).cast::<memtrace_common::kernel::Settings>();
        // SAFETY: the global is a `Settings`, which the loader has filled in. The read is volatile
        // because the compiler believes it to be zero.
        unsafe { (&raw const (*settings).$($field).+).read_volatile() }
    }};
}
pub(crate) use setting;
