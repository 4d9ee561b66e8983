//! Shortens the names of C++ templates and Rust generics for a table or a label, where they would fill
//! many lines. JSON and tooltips keep every name whole.

use std::collections::{BTreeMap, BTreeSet};

use crate::text::printable;

/// A name of up to this many bytes is left alone.
const MAX_BYTES: usize = 80;
/// Two names that would read the same are told apart by an excerpt of this many characters.
const EXCERPT_CHARS: usize = 24;
const STRING: &str =
    "std::__cxx11::basic_string<char, std::char_traits<char>, std::allocator<char> >";

/// A printable name in which `…` stands for template arguments, the innermost first.
pub fn short(name: &str) -> String {
    let name = printable(name);
    if name.len() <= MAX_BYTES {
        return name.into_owned();
    }
    let name = name.replace(STRING, "std::string");
    let mut attempts = (0..=2).rev().map(|levels| with_levels(&name, levels));
    let fitting = attempts.find(|it| it.as_ref().is_some_and(|it| it.len() <= MAX_BYTES)).flatten();
    fitting.or_else(|| with_levels(&name, 0)).unwrap_or_else(|| {
        // The brackets do not match in a name whose middle was cut out when it was recorded.
        match (name.split_once('<'), name.rsplit_once('>')) {
            (Some((before, _)), Some((_, after))) => format!("{before}<…>{after}"),
            _ => name.clone(),
        }
    })
}

/// Shortens the names of one table, so that different names still read differently.
pub(super) fn all_short<'a>(names: impl Iterator<Item = &'a str>) -> Vec<String> {
    let pairs: Vec<(&str, String)> = names.map(|name| (name, short(name))).collect();
    let mut alike: BTreeMap<&str, BTreeSet<&str>> = BTreeMap::new();
    pairs.iter().for_each(|(name, short)| _ = alike.entry(short).or_default().insert(name));
    let mut uses: BTreeMap<String, usize> = BTreeMap::new();
    let distinct = |&(name, ref short): &(&str, String)| {
        // In a sorted set, the name that shares the longest start with this one is next to it.
        let group = &alike[&**short];
        let neighbours =
            group.range(..name).next_back().into_iter().chain(group.range(name..).nth(1));
        let shared =
            |other: &&str| name.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count();
        let Some(shared) = neighbours.map(shared).max() else { return short.clone() };
        let label = format!("{short} [with …{}…]", excerpt(name, shared));
        match uses.entry(label.clone()).and_modify(|count| *count += 1).or_insert(1) {
            1 => label,
            count => format!("{label} #{count}"),
        }
    };
    pairs.iter().map(distinct).collect()
}

/// A few printable characters of `name`, from the start of the word in which byte `at` lies.
fn excerpt(name: &str, at: usize) -> String {
    let before = &name[..name.floor_char_boundary(at)];
    let word = before.trim_end_matches(|c: char| c.is_alphanumeric() || c == '_').len();
    let start = name.floor_char_boundary(word.max(at.saturating_sub(EXCERPT_CHARS / 2)));
    printable(&name[start..]).chars().take(EXCERPT_CHARS).collect()
}

/// The name with only so many levels of template arguments, or `None` if its brackets do not match.
fn with_levels(name: &str, levels: usize) -> Option<String> {
    // For each open bracket, whether it began template arguments. Those of `<T as Trait>` and `<init>` do not.
    let (mut open, mut depth, mut kept) = (Vec::new(), 0, String::new());
    for (index, c) in name.char_indices() {
        let before = &name[..index];
        let is_operator = || {
            before.ends_with('-') || before.trim_end_matches(['<', '>', '=']).ends_with("operator")
        };
        match c {
            '<' if !is_operator() => {
                let is_template = before.ends_with(|c: char| c.is_alphanumeric() || c == '_');
                kept.extend((depth <= levels).then_some(c));
                depth += usize::from(is_template);
                kept.extend((is_template && depth == levels + 1).then_some('…'));
                open.push(is_template);
                continue;
            }
            '>' if !is_operator() => depth -= usize::from(open.pop()?),
            _ => {}
        }
        kept.extend((depth <= levels).then_some(c));
    }
    open.is_empty().then_some(kept)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn map_of(value: &str) -> String {
        let pair = format!("std::pair<{STRING} const, {value}>");
        format!("std::map<{STRING}, {value}, std::less<{STRING} >, std::allocator<{pair} > >")
    }

    #[test]
    fn template_arguments_give_way_and_the_function_stays() {
        let map = map_of("shop::checkout::Session");
        for (name, expected) in [
            ("cache::grow<int>".to_owned(), "cache::grow<int>"),
            (format!("Index<{STRING}>::add"), "Index<std::string>::add"),
            (format!("{map}::operator[] a.h:7"), "std::map<…>::operator[] a.h:7"),
            (format!("{map}::operator<<"), "std::map<…>::operator<<"),
            (format!("Ptr<{map}>::operator->"), "Ptr<std::map<…>>::operator->"),
            (format!("<Cache<{map}> as Clone>::clone"), "<Cache<std::map<…>> as Clone>::clone"),
            (format!("Deep<A<B<{STRING}…#1a2b…{STRING}>::make"), "Deep<…>::make"),
        ] {
            assert_eq!(short(&name), expected);
        }
    }

    #[test]
    fn names_that_would_read_the_same_show_where_they_differ() {
        let names = ["Session", "Sensor"]
            .map(|value| format!("f<g<{}>, {}>", "x".repeat(90), value.repeat(12)));
        let shown = all_short(names.iter().map(String::as_str));
        assert!(
            shown[0].starts_with("f<…> [with …Session") && shown[1].contains("…Sensor"),
            "{shown:?}"
        );
    }

    #[test]
    fn names_that_differ_in_two_places_all_read_differently() {
        let filler = "x".repeat(90);
        let names =
            ["AP", "AQ", "BP", "BQ"].map(|it| format!("f<{}{filler}, {}>", &it[..1], &it[1..]));
        assert_eq!(BTreeSet::from_iter(all_short(names.iter().map(String::as_str))).len(), 4);
    }

    proptest! {
        #[test]
        fn any_names_can_be_shortened(names in prop::collection::vec("(operator|[<>=aé:-]){0,120}", 0..4)) {
            prop_assert_eq!(all_short(names.iter().map(String::as_str)).len(), names.len());
        }
    }
}
