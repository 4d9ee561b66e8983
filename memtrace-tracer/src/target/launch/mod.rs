//! Starts a command so that it is traced from its first instruction.

mod command;
mod supervisor;

pub use self::command::{Command, Launched};
pub use self::supervisor::OnExit;
pub(crate) use self::supervisor::Supervisor;
