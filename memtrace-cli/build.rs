//! Sets `has_tracer` where `Cargo.toml` brings in the tracer. Elsewhere memtrace only reads and reports.

use std::env;

fn main() {
    println!("cargo::rustc-check-cfg=cfg(has_tracer)");
    let target = |fact: &str| env::var(format!("CARGO_CFG_TARGET_{fact}")).unwrap_or_default();
    if target("OS") == "linux" && matches!(&*target("ARCH"), "aarch64" | "x86_64") {
        println!("cargo::rustc-cfg=has_tracer");
    }
}
