//! Node.js, whose JavaScript is named from the perf map that V8 writes when it is asked to.

use memtrace_binary::{Binary, V8_MARK};
use memtrace_common::address::Bias;
use memtrace_profile::record::{CodeKind, Function};

use super::kind::{Detector, Runtime};
use crate::model::Notice;

pub(super) const DETECTOR: Detector =
    Detector { variable_prefix: Some(V8_MARK), frames_in_memory: None, detect: Node::detect };

/// V8 begins the name of a JavaScript function with one of these, by its release and by how it was compiled.
const TAGS: [&str; 6] = ["JS", "LazyCompile", "Function", "InterpretedFunction", "Eval", "Script"];
/// The tier follows: the interpreter, Sparkplug, Maglev or TurboFan. Code that is specialized for one
/// closure has a prime too.
const TIERS: [char; 5] = ['~', '^', '+', '*', '\''];

struct Node;

impl Node {
    fn detect(binary: &Binary, _: Bias) -> Option<Box<dyn Runtime>> {
        binary.variables().contains_key(V8_MARK).then(|| Box::new(Self) as _)
    }
}

impl Runtime for Node {
    fn describe(&self) -> String {
        "Node.js".to_owned()
    }

    /// Without the options that write a map, all interpreted functions share one frame of V8's own.
    fn needs_perf_map(&self) -> bool {
        true
    }

    fn notice(&self, lacks_perf_map: bool) -> Option<Notice> {
        lacks_perf_map.then_some(Notice::NodeWithoutPerfMap)
    }

    fn perf_map_function(&self, name: &str) -> Option<(Function, CodeKind)> {
        Some((without_tier(name)?, CodeKind::Jit))
    }
}

/// The function that a name such as `JS:*handle /srv/app.js:12:30` stands for, whatever its tier.
pub(super) fn without_tier(name: &str) -> Option<Function> {
    let (_, rest) = name.split_once(':').filter(|(tag, _)| TAGS.contains(tag))?;
    let rest = rest.trim_start_matches(TIERS);
    // Both the name and the path may have spaces in them.
    let starts = [" /", " file:", " node:"].into_iter().filter_map(|start| rest.find(start));
    let (name, place) = rest.split_at(starts.min().or(rest.rfind(' ')).unwrap_or(rest.len()));
    let (mut file, mut line) = (place.trim_start(), None);
    // The column is optional, so the line is the last of up to two numbers to come off.
    for _ in 0..2 {
        if let Some((before, Ok(number))) =
            file.rsplit_once(':').map(|(before, it)| (before, it.parse()))
        {
            (file, line) = (before, Some(number));
        }
    }
    let name = if name.is_empty() { "(anonymous)" } else { name }.to_owned();
    Some(Function { name, file: (!file.is_empty()).then(|| file.to_owned()), line })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_tier_of_a_function_has_the_same_name_file_and_line() {
        let parse = |name| {
            without_tier(name)
                .map(|it| format!("{}|{}|{:?}", it.name, it.file.unwrap_or_default(), it.line))
        };
        for name in
            ["JS:~keep /a b/s.js:3:21", "JS:*'keep /a b/s.js:3:21", "LazyCompile:^keep /a b/s.js:3"]
        {
            assert_eq!(parse(name).unwrap(), "keep|/a b/s.js|Some(3)");
        }
        assert_eq!(parse("JS:+get size node:buffer:7:1").unwrap(), "get size|node:buffer|Some(7)");
        assert_eq!(parse("Eval:~ [eval]:1:1").unwrap(), "(anonymous)|[eval]|Some(1)");
        assert_eq!(parse("Builtin:ArrayPush"), None);
    }
}
