//! What keeps some blocks of a heap: how many are lost, and who holds the others.

use serde::{Deserialize, Serialize};

/// A verdict needs this share of the bytes. The newest block of a leak, for one, is often still held.
const NEARLY_ALL: f64 = 0.95;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Reach {
    /// No pointer leads to these from outside the heap, not even through other blocks.
    pub lost_blocks: u64,
    pub lost_bytes: u64,
    pub held_blocks: u64,
    pub held_bytes: u64,
    /// These have no known holder, and yet cannot be called lost. Most often they changed during the scan.
    pub unknown_blocks: u64,
    pub unknown_bytes: u64,
    /// The largest holders, largest first.
    pub holders: Vec<Holder>,
}

/// A global variable, a thread, or other memory outside the heap, with the blocks that it is the nearest to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Holder {
    pub name: String,
    pub blocks: u64,
    pub bytes: u64,
    /// The part of `bytes` that no other holder reaches.
    pub sole_bytes: u64,
    /// The type or the size of each block on the way from the holder to the largest part of its bytes.
    pub path: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Fate {
    Lost,
    Held,
    Unknown,
    Mixed,
}

impl Reach {
    pub fn blocks(&self) -> u64 {
        self.lost_blocks.saturating_add(self.held_blocks).saturating_add(self.unknown_blocks)
    }

    /// What share of all the bytes these `bytes` are.
    pub fn share_of(&self, bytes: u64) -> f64 {
        let all = self.lost_bytes as f64 + self.held_bytes as f64 + self.unknown_bytes as f64;
        bytes as f64 / all.max(1.0)
    }

    pub fn fate(&self) -> Fate {
        let fates = [
            (self.lost_bytes, Fate::Lost),
            (self.held_bytes, Fate::Held),
            (self.unknown_bytes, Fate::Unknown),
        ];
        let clear = fates.into_iter().find(|&(bytes, _)| self.share_of(bytes) >= NEARLY_ALL);
        clear.map_or(if self.blocks() == 0 { Fate::Unknown } else { Fate::Mixed }, |(_, fate)| fate)
    }

    /// Adds the figures of other blocks. A holder keeps the path that it has.
    pub fn absorb(&mut self, other: &Self) {
        let add = |sum: &mut u64, more: u64| *sum = sum.saturating_add(more);
        add(&mut self.lost_blocks, other.lost_blocks);
        add(&mut self.lost_bytes, other.lost_bytes);
        add(&mut self.held_blocks, other.held_blocks);
        add(&mut self.held_bytes, other.held_bytes);
        add(&mut self.unknown_blocks, other.unknown_blocks);
        add(&mut self.unknown_bytes, other.unknown_bytes);
        for holder in &other.holders {
            match self.holders.iter_mut().find(|own| own.name == holder.name) {
                Some(own) => {
                    add(&mut own.blocks, holder.blocks);
                    add(&mut own.bytes, holder.bytes);
                    add(&mut own.sole_bytes, holder.sole_bytes);
                }
                None => self.holders.push(holder.clone()),
            }
        }
        self.holders.sort_by_key(|holder| std::cmp::Reverse(holder.bytes));
    }
}
