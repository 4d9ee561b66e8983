//! Who may read what root has traced: the user who ran sudo, the `memtrace` group, and nobody else.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, lchown};
use std::path::Path;

use nix::unistd::{Gid, Group, Uid, geteuid};

/// The user who ran sudo, and that user's group.
pub fn sudo_user() -> Option<(Uid, Gid)> {
    let id = |name| std::env::var(name).ok()?.parse().ok();
    let user = (Uid::from_raw(id("SUDO_UID")?), Gid::from_raw(id("SUDO_GID")?));
    geteuid().is_root().then_some(user)
}

/// Gives a file or socket to its readers. `group_bits` say what the group may do with it.
pub fn share(path: &Path, group_bits: u32) -> io::Result<()> {
    let group = Group::from_name("memtrace").ok().flatten().filter(|_| geteuid().is_root());
    let mode = if group.is_some() { 0o600 | group_bits } else { 0o600 };
    lchown(
        path,
        Some(sudo_user().map_or(geteuid(), |(user, _)| user).as_raw()),
        group.map(|group| group.gid.as_raw()),
    )?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}
