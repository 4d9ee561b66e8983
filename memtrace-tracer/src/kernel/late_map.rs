//! A large hash map that is made only once it may be needed. Even an empty one takes 16 bytes of kernel
//! memory for each entry that it could hold.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::OnceLock;

use anyhow::Result;
use bytemuck::Pod;

use super::map::Map;
use super::programs::Programs;
use super::sys::MapTypes;

pub(super) struct LateMap<K, V> {
    /// The array of maps in which the programs look for this one, and its index there.
    places: Map<u32, RawFd>,
    index: u32,
    entries: u32,
    /// Linux 6.1's `bpf_map_meta_equal` keeps a map without types out of an array that was declared with them.
    types: MapTypes,
    map: OnceLock<Map<K, V>>,
}

impl<K: Pod, V: Pod> LateMap<K, V> {
    pub(super) fn new(programs: &Programs, name: &str, index: u32, entries: u32) -> Result<Self> {
        let (places, types) = (programs.map(name)?, programs.inner_types(name)?);
        Ok(Self { places, index, entries, types, map: OnceLock::new() })
    }

    /// Makes the map and gives it to the programs, which takes a grace period.
    pub(super) fn make(&self) -> io::Result<()> {
        let new = Map::create_hash(self.entries, &self.types)?;
        // Userspace must know the map before a program can put anything into it.
        let map = self.map.get_or_init(|| new);
        self.places.set(&self.index, &map.as_fd().as_raw_fd())
    }

    pub(super) fn get(&self) -> Option<&Map<K, V>> {
        self.map.get()
    }
}
