//! What the tracer has found out, for `memtrace doctor`.

use std::collections::BTreeSet;

use super::Tracer;
use crate::kernel::LinkKind;

pub struct Examination {
    /// The best kind of link that the kernel has.
    pub links: String,
    pub has_only_classic_links: bool,
    pub trap_ns: u64,
    /// The traced libraries that have no more names than those they export.
    pub stripped: BTreeSet<String>,
    /// Why a traced allocator's code cannot take a gate.
    pub gate_refusal: Option<String>,
}

impl Tracer {
    pub fn examine(&self) -> Examination {
        let kernel = &self.tools.kernel;
        let modules = || {
            self.traces
                .values()
                .flat_map(|live| live.code.libraries())
                .map(|library| &library.module)
        };
        let stripped =
            modules().filter(|module| module.is_stripped && !module.name.starts_with('['));
        Examination {
            links: kernel.link_kind.to_string(),
            has_only_classic_links: kernel.link_kind == LinkKind::Classic,
            trap_ns: kernel
                .costs
                .of(memtrace_common::trace::Hits { emulated: 1, ..Default::default() }),
            stripped: stripped.map(|module| module.name.clone()).collect(),
            gate_refusal: modules().find_map(|module| {
                Some(module.plan.blueprint.as_ref()?.as_ref().err()?.to_string())
            }),
        }
    }
}
