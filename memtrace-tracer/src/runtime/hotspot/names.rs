//! Java methods as `pkg.Class.method`, the same in every run.

/// `class` is as the JVM has it, with slashes, and for a hidden class with its address.
pub(super) fn qualified(class: &str, method: &str) -> String {
    let class = class.split_once("+0x").map_or(class, |(class, _)| class);
    format!("{}.{method}", class.replace('/', "."))
}

/// The glue behind lambdas and method handles, which Java's own stack traces leave out too.
pub(super) fn is_hidden(name: &str) -> bool {
    let is_glue = |class: &str| class.starts_with("LambdaForm$") || class.contains("$Holder.");
    name.contains("$$Lambda") || name.strip_prefix("java.lang.invoke.").is_some_and(is_glue)
}

/// jcmd writes `void pkg.Class.method(int)`, and perf-map-agent `Lpkg/Class;::method`.
pub(in crate::runtime) fn from_perf_map(name: &str) -> String {
    if let Some((class, method)) = name.strip_prefix('L').and_then(|rest| rest.split_once(";::")) {
        return qualified(class, method.split('(').next().unwrap_or(method));
    }
    let declared = name.split_once('(').and_then(|(head, _)| head.split_once(' '));
    match declared.and_then(|(_, path)| path.rsplit_once('.')) {
        Some((class, method)) => qualified(class.split("/0x").next().unwrap_or(class), method),
        None => name.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_writer_of_perf_maps_gives_the_same_name() {
        for name in ["void a.B.run(int, java.lang.String[])", "La/B;::run", "int a.B/0x7f00.run()"]
        {
            assert_eq!(from_perf_map(name), "a.B.run");
        }
        assert_eq!(from_perf_map("StubRoutines (1)"), "StubRoutines (1)");
    }
}
