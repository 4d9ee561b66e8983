//! What tracing needs to know of an ELF file: its unwind table, its allocators and its names.
//!
//! Nothing here needs privileges or looks at a process, and it builds on any Unix. Every file may
//! be damaged, or may change while it is being read.

mod allocators;
mod arch;
mod binary;
mod code;
mod debug_file;
mod debug_search;
mod demangle;
mod downloaded;
mod dwarf;
mod eh_frame;
mod elf;
mod file;
mod go;
mod linked_files;
mod machine;
mod outline;
mod python;
mod supplement;
mod symbol_file;
mod symbols;
mod truncation;
mod variables;

pub use allocators::{BlindSpot, Declaration, DeclarationError, GateObstacle, ProbePlan};
pub use binary::{Binary, Contents, Inspection, Interests, V8_MARK};
pub use debug_search::DebugSearch;
pub use demangle::{bounded_name, plain_name, plain_type};
pub use downloaded::Downloaded;
pub use dwarf::Shortfall;
pub use file::{Stamp, memory_file, path_of};
#[cfg(feature = "fuzz")]
pub use go::fuzz::{fuzz_go_table, go_table_seed};
pub use go::{GoCall, GoNames, GoProgram, HeapProfile};
pub use machine::Machine;
pub use outline::Outline;
pub use python::Interpreter;
pub use symbol_file::SymbolFile;
pub use symbols::SymbolReader;
pub use variables::Variables;
