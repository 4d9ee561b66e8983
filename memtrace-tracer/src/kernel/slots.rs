//! Each trace's share of the kernel's arrays.

use std::collections::VecDeque;
use std::io;
use std::ops::Deref;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use bytemuck::Zeroable;
use memtrace_common::shared::Shared;
use memtrace_common::trace::{Hits, MAX_TRACES, Slot, TraceState};

use super::map::{Map, SharedArray};

pub(crate) struct Slots {
    states: SharedArray<TraceState>,
    hits: Map<u32, Hits>,
    free: Mutex<VecDeque<Slot>>,
}

/// The use of one slot. Every link whose cookies name the slot keeps it from being reused.
pub(crate) struct Lease {
    slots: Arc<Slots>,
    pub(crate) slot: Slot,
}

impl Slots {
    pub(super) fn open(ebpf: &aya::Ebpf) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            // SAFETY: that is its type, and a `TraceState` is all `Shared` words.
            states: unsafe { SharedArray::open(ebpf, "TRACES")? },
            hits: Map::open(ebpf, "HITS")?,
            free: Mutex::new((0..MAX_TRACES as u16).map(Slot).collect()),
        }))
    }

    /// A slot whose state and hits are all zero.
    pub(crate) fn lease(self: &Arc<Self>) -> Result<Arc<Lease>> {
        let slot = self.free.lock().unwrap_or_else(PoisonError::into_inner).pop_front();
        let slot =
            slot.with_context(|| format!("{MAX_TRACES} processes are being traced already"))?;
        let lease = Lease { slots: Arc::clone(self), slot };
        self.hits.set(&slot.0.into(), &Hits::zeroed())?;
        let words = size_of::<TraceState>() / size_of::<Shared>();
        // SAFETY: a `TraceState` is `repr(C)`, and holds nothing but `Shared` words.
        let words =
            unsafe { std::slice::from_raw_parts((&raw const *lease).cast::<Shared>(), words) };
        words.iter().for_each(|word| word.set(0));
        Ok(Arc::new(lease))
    }
}

impl Lease {
    /// The hits so far, on all CPUs.
    pub(crate) fn hits(&self) -> io::Result<Hits> {
        let per_cpu = self.slots.hits.get_all(&self.slot.0.into())?;
        Ok(per_cpu
            .into_iter()
            .fold(Hits::default(), |sum, hits| sum.combine(hits, u64::wrapping_add)))
    }
}

impl Deref for Lease {
    type Target = TraceState;

    fn deref(&self) -> &TraceState {
        &self.slots.states.as_slice()[usize::from(self.slot.0)]
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.id.set(0);
        self.slots.free.lock().unwrap_or_else(PoisonError::into_inner).push_back(self.slot);
    }
}
