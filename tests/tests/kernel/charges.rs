//! A cgroup's charge, part by part. The guests have version 2 of cgroups, and a host may have either.

use std::fs;

use memtrace_tests::{Cgroup, Running, Scratch, Tree, assert_near, program, wait_until};

const MIB: u64 = 1 << 20;

#[test]
fn a_cgroups_parts_add_up_to_its_charge_and_its_files_are_named() {
    let (cgroup, scratch) = (Cgroup::with_limit("parts", 400 * MIB), Scratch::default());
    let directory = scratch.path("memory");
    fs::create_dir(&directory).unwrap();
    let words = ["unshare", "--mount", &program("holder"), &directory];
    let mut holder = Running::target(&cgroup.joining(&words));
    let (tree, truth) = (cgroup.explain(), holder.truth().0);
    assert_near(tree.bytes, cgroup.charge(), 0.02);
    assert_eq!(tree.limit_bytes, Some(400 * MIB));
    tree.assert_explained();
    for (name, key) in [
        (format!("{directory}/closed"), "closed"),
        (format!("{directory}/gone (deleted)"), "deleted"),
        ("memfd:spill".to_owned(), "memfd"),
    ] {
        assert_near(tree.named(&name).bytes, truth[key], 0.1);
    }
    assert_near(tree.total("malloc_in_use"), truth["heap"], 0.05);
    assert!(tree.total("kernel") >= truth["pipes"]);
    // Version 1 leaves sockets out of the charge.
    assert_eq!(
        tree.total("sockets") >= truth["sockets"],
        cgroup.0.join("memory.max").exists(),
        "{tree:#?}"
    );

    let promised = tree.finding("shared_file")["returnable_bytes"].as_u64().unwrap();
    holder.step();
    wait_until("the file's memory has come back", || {
        (tree.bytes - cgroup.charge()).abs_diff(promised) < promised / 20
    });
}

#[test]
fn pages_that_are_charged_to_another_cgroup_are_left_out() {
    let cgroup = Cgroup::with_limit("moved", 400 * MIB);
    let mut target = Running::target(&[&program("census-glibc"), "own-mapping", "40"]);
    cgroup.add(&target.pid());
    target.step();
    let tree = cgroup.explain();
    assert!(tree.bytes < 4 * MIB && tree.notices.is_empty(), "{tree:#?}");
    assert!(Tree::of_pid(&target.pid()).bytes > 40 * MIB);
}

#[test]
fn the_share_in_huge_pages_is_the_kernels() {
    let target = Running::target(&[&program("census-glibc"), "own-mapping", "16"]);
    wait_until("the kernel and memtrace agree", || {
        let rollup = fs::read_to_string(format!("/proc/{}/smaps_rollup", target.pid())).unwrap();
        let figure = rollup.lines().find_map(|line| line.strip_prefix("AnonHugePages:")).unwrap();
        Tree::of_pid(&target.pid()).part("unexplained").huge_bytes >> 10
            == figure.trim_end_matches("kB").trim().parse::<u64>().unwrap()
    });
}
