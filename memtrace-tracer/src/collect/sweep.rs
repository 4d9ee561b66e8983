//! Clears the kernel's maps of what ended traces left. That takes a pass over all, so it waits until
//! there is enough to clear.

use std::collections::HashMap;
use std::io;

use memtrace_common::ledger::TraceId;
use memtrace_common::trace::MAX_STACKS;

use super::live::LiveTrace;
use crate::kernel::Kernel;

#[derive(Default)]
pub(super) struct Sweeper {
    /// Those of ended traces.
    pub(super) blocks: u64,
    /// Those that have been reported since the last sweep.
    pub(super) stacks: u64,
}

impl Sweeper {
    pub(super) fn sweep(
        &mut self,
        kernel: &Kernel,
        traces: &HashMap<TraceId, LiveTrace>,
    ) -> io::Result<()> {
        let trace = |id: u64| traces.get(&(id as TraceId));
        if self.blocks > 10_000 {
            self.blocks = 0;
            kernel.retain_blocks(|id| trace(id).is_some())?;
        }
        if self.stacks > u64::from(MAX_STACKS) / 4 {
            self.stacks = 0;
            // A stack that holds nothing can be forgotten: it is reported again if it comes back.
            kernel.stacks.retain(|key, outstanding| {
                let Some(live) = trace(key.trace) else { return false };
                live.lease.stacks.subtract((outstanding.objects == 0).into());
                outstanding.objects != 0
            })?;
        }
        Ok(())
    }
}
