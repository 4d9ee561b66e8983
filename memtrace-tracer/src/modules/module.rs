//! A binary that the kernel can walk through: it has an ID, and its unwind table is loaded.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use memtrace_binary::Binary;
use memtrace_common::frame::ModuleId;

use super::gate_rules;
use crate::kernel::{Pages, Table};

/// The IDs that no module has. The one that has been free the longest is used first, so that no walk
/// that is still under way can find a new table under an old ID.
pub(super) struct FreeIds(Mutex<VecDeque<ModuleId>>);

impl FreeIds {
    pub(super) fn new() -> Arc<Self> {
        let ids = (ModuleId::NONE.0 + 1..ModuleId::FIRST_RESERVED.0).map(ModuleId);
        Arc::new(Self(Mutex::new(ids.collect())))
    }

    pub(super) fn count(&self) -> usize {
        self.lock().len()
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<ModuleId>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// An ID that becomes free again when this is dropped.
struct TakenId {
    id: ModuleId,
    free: Arc<FreeIds>,
}

impl Drop for TakenId {
    fn drop(&mut self) {
        self.free.lock().push_back(self.id);
    }
}

pub(crate) struct Module {
    binary: Arc<Binary>,
    /// The table is declared before the ID, so that its root page is gone before the ID is free.
    table: Table,
    id: TakenId,
}

impl Module {
    pub(super) fn load(
        binary: Arc<Binary>,
        pages: &Arc<Pages>,
        free: &Arc<FreeIds>,
    ) -> Result<Self> {
        let id = free.lock().pop_front().context("too many libraries are loaded")?;
        let id = TakenId { id, free: Arc::clone(free) };
        let rows = gate_rules::with_own(&binary).map(|(address, rule)| (address, rule.to_bits()));
        let table =
            pages.store(Some(id.id.into()), rows).context("no room for its unwind table")?;
        Ok(Self { binary, table, id })
    }

    pub(crate) fn id(&self) -> ModuleId {
        self.id.id
    }

    pub(crate) fn binary(&self) -> &Arc<Binary> {
        &self.binary
    }

    pub(super) fn page_count(&self) -> usize {
        self.table.page_count()
    }
}
