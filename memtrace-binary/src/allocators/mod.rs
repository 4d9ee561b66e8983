//! Which allocators a file holds, and how their functions are probed or gated.

mod catalog;
mod gate_plan;
mod probe_plan;
mod recognize;

pub use self::catalog::Allocator;
pub(crate) use self::catalog::stripped_allocator;
pub use self::gate_plan::GateObstacle;
pub use self::probe_plan::ProbePlan;
