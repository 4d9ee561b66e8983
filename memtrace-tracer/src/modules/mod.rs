//! The ELF files that traced processes map. Each distinct file is inspected once, and its unwind table
//! stays in the kernel while a process uses it.

mod cache;
pub(crate) mod gate_rules;
mod loader;
mod module;

pub(crate) use self::cache::ModuleCache;
pub(crate) use self::loader::Loader;
pub(crate) use self::module::Module;
