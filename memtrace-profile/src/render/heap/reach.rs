//! What keeps some blocks, in words.

use crate::render::names::short;
use crate::survey::reach::{Fate, Holder, Reach};
use crate::units::{counted, percent};

/// A smaller share is not worth a word. A trace's samples need this share to be lost before that means a leak.
const MIN_SHARE: f64 = 0.05;

/// The holder, and the blocks on the way from there: `sessions → 72 B → 4008 B`.
pub(super) fn way(holder: &Holder) -> String {
    let names = std::iter::once(&holder.name).chain(&holder.path);
    names.map(|name| short(name)).collect::<Vec<_>>().join(" → ")
}

/// `lost`, `held by sessions → 72 B`, or the share of each.
pub(super) fn phrase(reach: &Reach) -> String {
    let mut shares =
        vec![(reach.lost_bytes, "lost".to_owned()), (reach.unknown_bytes, "unknown".to_owned())];
    shares.extend(reach.holders.iter().map(|it| (it.bytes, format!("held by {}", way(it)))));
    shares.retain(|&(bytes, _)| reach.share_of(bytes) >= MIN_SHARE);
    shares.sort_by_key(|&(bytes, _)| std::cmp::Reverse(bytes));
    let rest = 1.0 - shares.iter().map(|&(bytes, _)| reach.share_of(bytes)).sum::<f64>();
    if let [(_, only)] = &shares[..]
        && rest < MIN_SHARE
    {
        return only.clone();
    }
    let listed =
        shares.iter().map(|(bytes, what)| format!("{} {what}", percent(reach.share_of(*bytes))));
    let others = (rest >= MIN_SHARE && reach.held_bytes > 0)
        .then(|| format!("{} held by many others", percent(rest)));
    listed.chain(others).collect::<Vec<_>>().join("; ")
}

/// The verdict on a stack, from the blocks that its trace has recorded.
pub(in crate::render) fn of_samples(reach: &Reach) -> String {
    let conclusion = match reach.fate() {
        _ if reach.share_of(reach.lost_bytes) >= MIN_SHARE => {
            "Nothing points to a lost block, so this is a leak."
        }
        Fate::Held => {
            "The program can still reach them, so this is a cache or a list that is never trimmed."
        }
        Fate::Lost | Fate::Unknown | Fate::Mixed => "That is no verdict.",
    };
    let blocks =
        counted(reach.blocks(), "sampled block") + if reach.blocks() == 1 { " is" } else { " are" };
    format!("In a scan, its {} {}. {conclusion}", blocks, phrase(reach))
}
