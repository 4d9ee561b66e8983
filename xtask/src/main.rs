mod ebpf;
mod install;
mod shell;
use clap::Parser;
#[derive(Parser)]
enum Task {
    Ebpf(ebpf::Options),
}
fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Ebpf(o) => ebpf::run(&o),
    }
}
