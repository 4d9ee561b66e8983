//! Typed access to the programs' maps.

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use anyhow::{Context, Result, bail, ensure};
use aya::maps::MapData;
use aya_obj::generated::{BPF_ANY, BPF_EXIST, bpf_cmd};
use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};

use super::sys;

const BATCH: usize = 1024;

pub(super) fn data_of(map: &aya::maps::Map) -> Result<&MapData> {
    use aya::maps::Map::{Array, HashMap, PerCpuArray, RingBuf};
    match map {
        Array(data) | HashMap(data) | PerCpuArray(data) | RingBuf(data) => Ok(data),
        _ => bail!("the BPF object has a map of an unexpected type"),
    }
}

pub(crate) struct Map<K, V> {
    fd: OwnedFd,
    /// One, or for a per-CPU map, as many as there can be CPUs.
    values_per_key: usize,
    types: PhantomData<(K, V)>,
}

impl<K: Pod, V: Pod> Map<K, V> {
    pub(super) fn open(ebpf: &aya::Ebpf, name: &str) -> Result<Self> {
        let map = ebpf.map(name).with_context(|| format!("the BPF object has no map {name}"))?;
        let data = data_of(map)?;
        let info = data.info()?;
        let sizes = (info.key_size() as usize, info.value_size() as usize);
        ensure!(
            sizes == (size_of::<K>(), size_of::<V>()),
            "map {name} has other types than expected"
        );
        let values_per_key = match map {
            aya::maps::Map::PerCpuArray(_) => aya::util::nr_cpus().map_err(|(_, error)| error)?,
            _ => 1,
        };
        Ok(Self { fd: data.fd().as_fd().try_clone_to_owned()?, values_per_key, types: PhantomData })
    }

    /// The key's value on each CPU.
    pub(crate) fn get_all(&self, key: &K) -> io::Result<Vec<V>> {
        let mut values = vec![V::zeroed(); self.values_per_key];
        let command = bpf_cmd::BPF_MAP_LOOKUP_ELEM;
        // SAFETY: `open` checked the sizes, and there is room for every CPU's value.
        unsafe { sys::map_element(command, self.fd.as_fd(), key, values.as_mut_ptr(), 0)? };
        Ok(values)
    }

    pub(crate) fn set(&self, key: &K, value: &V) -> io::Result<()> {
        self.update(key, value, BPF_ANY)
    }

    /// Fails with `NotFound` if the key has no value yet.
    pub(crate) fn replace(&self, key: &K, value: &V) -> io::Result<()> {
        self.update(key, value, BPF_EXIST)
    }

    fn update(&self, key: &K, value: &V, flags: u32) -> io::Result<()> {
        let values = vec![*value; self.values_per_key];
        let command = bpf_cmd::BPF_MAP_UPDATE_ELEM;
        // SAFETY: `open` checked the sizes, and there is a value for every CPU.
        unsafe { sys::map_element(command, self.fd.as_fd(), key, values.as_ptr(), flags) }
    }

    /// The key need not be there.
    pub(crate) fn remove(&self, key: &K) {
        let command = bpf_cmd::BPF_MAP_DELETE_ELEM;
        // SAFETY: `open` checked the key's size, and the command takes no value.
        let _ =
            unsafe { sys::map_element(command, self.fd.as_fd(), key, std::ptr::null::<V>(), 0) };
    }

    /// Empties a hash map.
    pub(crate) fn drain(&self, visit: impl FnMut(&K, &V)) -> io::Result<()> {
        self.scan(bpf_cmd::BPF_MAP_LOOKUP_AND_DELETE_BATCH, visit)
    }

    /// Removes the entries of a hash map for which `keep` is false.
    pub(crate) fn retain(&self, mut keep: impl FnMut(&K, &V) -> bool) -> io::Result<()> {
        self.scan(bpf_cmd::BPF_MAP_LOOKUP_BATCH, |key, value| {
            if !keep(key, value) {
                self.remove(key);
            }
        })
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

/// An array that both sides use in place.
pub(super) struct SharedArray<T> {
    memory: MmapRaw,
    types: PhantomData<T>,
}

impl<T: Sync> SharedArray<T> {
    /// # Safety
    ///
    /// The map's values must be `T`s, and those made of nothing but `Shared` words.
    pub(super) unsafe fn open(ebpf: &aya::Ebpf, name: &str) -> Result<Self> {
        let data =
            data_of(ebpf.map(name).with_context(|| format!("the BPF object has no map {name}"))?)?;
        let bytes = data.info()?.max_entries() as usize * size_of::<T>();
        Ok(Self {
            memory: MmapOptions::new().len(bytes).map_raw(&data.fd().as_fd())?,
            types: PhantomData,
        })
    }

    pub(super) fn as_slice(&self) -> &[T] {
        // SAFETY: what `open` was promised; the mapping is page-aligned, and lives as long as `self`.
        unsafe {
            std::slice::from_raw_parts(
                self.memory.as_ptr().cast(),
                self.memory.len() / size_of::<T>(),
            )
        }
    }
}

/// Waits until every BPF program that is running has finished.
///
/// The kernel does that before it lets an update of a map of maps return.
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
