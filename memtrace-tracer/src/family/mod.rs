//! Decides which processes are traced: those that were asked for, and their descendants through fork
//! and exec. docs/architecture.md has a diagram of the states.
//!
//! All of this is pure. Events and the time go in, and actions come out. An action that takes time
//! ends in an event of its own.

mod machine;
mod member;
mod protocol;
mod requests;
#[cfg(test)]
mod tests;

pub(crate) use self::machine::{Family, Rules};
pub(crate) use self::protocol::{Action, Answer, Event, RequestId};
