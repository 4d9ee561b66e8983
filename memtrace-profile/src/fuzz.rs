//! Feeds any bytes to this crate's parsers. None may panic.

use crate::query::Selection;
use crate::store::grid::Grid;
use crate::store::{encoding, pieces};
use crate::time::{self, Tick, Time};
use crate::units;

pub fn typed(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let _ = units::parse_size(&text).map(units::bytes);
    let _ = units::parse_rate(&text).map(units::rate);
    let _ = text.parse::<Time>().map(|time| time::describe(time.counted_from(time::now())));
    let pairs = text.split('&').filter_map(|pair| pair.split_once('='));
    // Regular expressions are another crate's, and slow to compile.
    let pairs = pairs.filter(|(name, _)| !["focus", "ignore"].contains(name));
    let _ = Selection::default().with_parameters(
        &pairs.map(|(name, value)| (name.into(), value.into())).collect::<Vec<_>>(),
    );
}

/// What decodes must encode again to the same sums.
pub fn store(bytes: &[u8]) {
    let _ = encoding::decode_locations(bytes, &mut Vec::new());
    let decode = |bytes: &[u8]| {
        let mut changes = Vec::new();
        encoding::decode_changes(pieces::of_slice(bytes), Tick::MIN, |run| changes.extend(run))
            .map(|()| changes)
    };
    let sum = |changes: &[crate::record::Change]| {
        changes.iter().map(|change| change.freed.bytes).fold(0, u64::wrapping_add)
    };
    if let Ok(changes) = decode(bytes) {
        let again = encoding::encode_changes(
            changes.clone(),
            Grid { last: Tick(1_800_000_000), horizon: Tick(1000) },
        );
        assert_eq!(decode(&again).ok().map(|again| sum(&again)), Some(sum(&changes)));
    }
}
