//! Typed access to the programs' maps.

use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::{io, slice};

use anyhow::{Result, bail, ensure};
use aya::maps::MapData;
use aya_obj::generated::{BPF_ANY, BPF_EXIST, bpf_cmd};
use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};
use memtrace_common::shared::Shared;
use memtrace_common::trace::TraceState;

use super::sys;

const BATCH: usize = 1024;

pub(super) fn data_of(map: &aya::maps::Map) -> Result<&MapData> {
    use aya::maps::Map::{Array, ArrayOfMaps, HashMap, PerCpuArray, RingBuf};
    match map {
        Array(data) | ArrayOfMaps(data) | HashMap(data) | PerCpuArray(data) | RingBuf(data) => {
            Ok(data)
        }
        _ => bail!("the BPF object has a map of an unexpected type"),
    }
}

pub(super) struct Map<K, V> {
    fd: OwnedFd,
    /// A key has one value, or in a per-CPU map as many as there can be CPUs.
    values_per_key: usize,
    types: PhantomData<(K, V)>,
}

impl<K: Pod, V: Pod> Map<K, V> {
    pub(super) fn open(map: &aya::maps::Map) -> Result<Self> {
        let data = data_of(map)?;
        let info = data.info()?;
        let sizes = (info.key_size() as usize, info.value_size() as usize);
        ensure!(sizes == (size_of::<K>(), size_of::<V>()), "it has other types than expected");
        let values_per_key = match map {
            aya::maps::Map::PerCpuArray(_) => {
                aya::util::nr_cpus().map_err(|(_, error)| error)?.get() as usize
            }
            _ => 1,
        };
        Ok(Self { fd: data.fd().as_fd().try_clone_to_owned()?, values_per_key, types: PhantomData })
    }

    pub(super) fn create_hash(entries: u32, types: &sys::MapTypes) -> io::Result<Self> {
        Ok(Self {
            fd: sys::create_hash::<K, V>(entries, types)?,
            values_per_key: 1,
            types: PhantomData,
        })
    }

    pub(super) fn get(&self, key: &K) -> io::Result<V> {
        Ok(self.get_all(key)?[0])
    }

    /// The key's value on each CPU.
    pub(super) fn get_all(&self, key: &K) -> io::Result<Vec<V>> {
        let mut values = vec![V::zeroed(); self.values_per_key];
        let command = bpf_cmd::BPF_MAP_LOOKUP_ELEM;
        // SAFETY: `open` checked the sizes, and there is room for every CPU's value.
        unsafe { sys::map_element(command, self.fd.as_fd(), key, values.as_mut_ptr(), 0)? };
        Ok(values)
    }

    pub(super) fn set(&self, key: &K, value: &V) -> io::Result<()> {
        self.update(key, value, BPF_ANY)
    }

    /// Fails with `NotFound` if the key has no value yet.
    pub(super) fn replace(&self, key: &K, value: &V) -> io::Result<()> {
        self.update(key, value, BPF_EXIST)
    }

    fn update(&self, key: &K, value: &V, flags: u32) -> io::Result<()> {
        let values = vec![*value; self.values_per_key];
        let command = bpf_cmd::BPF_MAP_UPDATE_ELEM;
        // SAFETY: `open` checked the sizes, and there is a value for every CPU.
        unsafe { sys::map_element(command, self.fd.as_fd(), key, values.as_ptr(), flags) }
    }

    /// Returns whether the key was there.
    pub(super) fn remove(&self, key: &K) -> bool {
        let command = bpf_cmd::BPF_MAP_DELETE_ELEM;
        // SAFETY: `open` checked the key's size, and the command takes no value.
        unsafe { sys::map_element(command, self.fd.as_fd(), key, std::ptr::null::<V>(), 0) }.is_ok()
    }

    /// Empties a hash map.
    pub(super) fn drain(&self, visit: impl FnMut(&K, &V)) -> io::Result<()> {
        self.scan(bpf_cmd::BPF_MAP_LOOKUP_AND_DELETE_BATCH, visit)
    }

    /// Visits every entry of a hash map. The visitor may remove entries.
    pub(super) fn for_each(&self, visit: impl FnMut(&K, &V)) -> io::Result<()> {
        self.scan(bpf_cmd::BPF_MAP_LOOKUP_BATCH, visit)
    }

    fn scan(&self, command: bpf_cmd, mut visit: impl FnMut(&K, &V)) -> io::Result<()> {
        let (mut keys, mut values) = (vec![K::zeroed(); BATCH], vec![V::zeroed(); BATCH]);
        let mut position = 0;
        loop {
            // SAFETY: `open` checked the sizes, and no hash map here is per-CPU.
            let (count, is_last) = unsafe {
                sys::map_batch(command, self.fd.as_fd(), &mut position, &mut keys, &mut values)?
            };
            keys.iter().zip(&values).take(count).for_each(|(key, value)| visit(key, value));
            if is_last {
                return Ok(());
            }
        }
    }
}

impl<K, V> AsFd for Map<K, V> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// An array that both sides use in place.
pub(super) struct SharedArray<T> {
    memory: MmapRaw,
    types: PhantomData<T>,
}

/// # Safety
///
/// The type must be `repr(C)` or transparent, and made of nothing but [`Shared`] words.
pub(super) unsafe trait SharedWords: Sync {}

// SAFETY: it is one such word.
unsafe impl SharedWords for Shared {}
// SAFETY: it is `repr(C)`, and its fields are such words or structures of them.
unsafe impl SharedWords for TraceState {}

impl<T: SharedWords> SharedArray<T> {
    pub(super) fn open(map: &aya::maps::Map) -> Result<Self> {
        let data = data_of(map)?;
        let info = data.info()?;
        ensure!(info.value_size() as usize == size_of::<T>(), "it has another type than expected");
        let bytes = info.max_entries() as usize * size_of::<T>();
        let memory = MmapOptions::new().len(bytes).map_raw(&data.fd().as_fd())?;
        Ok(Self { memory, types: PhantomData })
    }

    /// Sets every word of one element to zero.
    pub(super) fn clear(&self, index: usize) {
        let start = (&raw const self.as_slice()[index]).cast::<Shared>();
        // SAFETY: `SharedWords` promises that the element is this many words.
        let words = unsafe { slice::from_raw_parts(start, size_of::<T>() / size_of::<Shared>()) };
        words.iter().for_each(|word| word.set(0));
    }

    pub(super) fn as_slice(&self) -> &[T] {
        // SAFETY: any bytes are valid `SharedWords`, and others may change them at any time. The
        // mapping is page-aligned, and lives as long as `self`.
        unsafe {
            slice::from_raw_parts(self.memory.as_ptr().cast(), self.memory.len() / size_of::<T>())
        }
    }
}

/// Waits until every BPF program that is running has finished.
///
/// The kernel's `maybe_wait_bpf_programs` does that before an update of a map of maps returns.
pub(super) struct GracePeriod {
    outer: OwnedFd,
    inner: OwnedFd,
}

impl GracePeriod {
    pub(super) fn new() -> io::Result<Self> {
        let inner = sys::create_cell(None)?;
        Ok(Self { outer: sys::create_cell(Some(inner.as_fd()))?, inner })
    }

    pub(super) fn wait(&self) -> io::Result<()> {
        let command = bpf_cmd::BPF_MAP_UPDATE_ELEM;
        // SAFETY: the outer map's keys and values are both four bytes.
        unsafe {
            sys::map_element(command, self.outer.as_fd(), &0_u32, &self.inner.as_raw_fd(), BPF_ANY)
        }
    }
}
