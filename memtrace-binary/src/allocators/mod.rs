//! Which allocators a file holds, and how their functions are probed or gated.

mod blind_spot;
mod catalog;
mod declaration;
mod entry;
mod gate_plan;
mod inlined;
mod probe_plan;
mod recognize;
mod signature;

pub use self::blind_spot::BlindSpot;
pub(crate) use self::blind_spot::unnamed_allocator;
pub use self::declaration::{Declaration, DeclarationError};
pub use self::gate_plan::GateObstacle;
pub use self::probe_plan::ProbePlan;
pub(crate) use self::recognize::allocator_names;
