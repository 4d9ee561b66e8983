//! Gathers what a Kubernetes node needs, and runs the test that boots one.

use std::fs;

use anyhow::{Result, ensure};

use crate::arch::Arch;
use crate::{image, install, programs, test, vm};

pub(crate) fn run() -> Result<()> {
    ensure!(
        Arch::HOST == Arch::Amd64,
        "the node is built for x86-64, so run this on such a machine"
    );
    vm::install_emulator(Arch::HOST)?;
    install::debian_packages(&["e2fsprogs", "iproute2"])?;
    let programs = programs::build(&["grow-glibc"])?;
    programs::link(&vm::Kernel::new(Arch::HOST, "6.12").files()?)?;
    for package in ["cni-plugins", "kubernetes-node=1.34"] {
        programs::link(&install::conda_package(package)?)?;
    }
    let images = programs.join("images");
    fs::create_dir_all(&images)?;
    image::write_memtrace(
        &[(Arch::HOST, programs::build_release()?)],
        &images.join("memtrace.tar"),
    )?;
    // With nothing to leak, the same program serves as a pod's sandbox.
    for name in ["grow", "pause"] {
        let program = images.join(name);
        fs::copy(programs.join("grow-glibc"), &program)?;
        image::write(
            &format!("{name}:1"),
            &[(Arch::HOST, vec![program])],
            &[name, "0", "0"],
            &images.join(name).with_extension("tar"),
        )?;
    }
    test::run_apart(test::NODE)
}
