//! Mounts an image's layers as a container's files.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::Path;
use std::process::{Command, Stdio};

use evalq_guest::shim::{Container, ROOTFS, UPPER};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::thread::UnshareFlags;

use crate::while_trying;

const WORK: &str = "work";

/// In a user namespace, the kernel keeps the overlay's notes in attributes that any user may write.
pub fn is_in_user_namespace() -> io::Result<bool> {
    Ok(!fs::read_to_string("/proc/self/uid_map")?.split_whitespace().eq(["0", "0", "4294967295"]))
}

/// The mount is in a namespace of this process's own, so it ends with the process whatever kills it.
pub fn mount_layers(Container { bundle, layers, .. }: &Container) -> io::Result<()> {
    #[expect(unsafe_code, reason = "`unshare` has no safe form")]
    // SAFETY: this leaves the table of descriptors shared.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }.map_err(while_trying("make a mount namespace"))?;
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    [WORK, ROOTFS].iter().try_for_each(|name| fs::create_dir(bundle.join(name)))?;
    // The worker has put files in /etc, which must keep the image's owner and mode.
    let mut images_own = layers.iter().filter_map(|layer| layer.join("etc").symlink_metadata().ok());
    if let Some(own) = images_own.next().filter(fs::Metadata::is_dir) {
        let etc = bundle.join(UPPER).join("etc");
        chown(&etc, Some(own.uid()), Some(own.gid())).and_then(|()| fs::set_permissions(&etc, own.permissions()))?;
    }

    // By descriptor, since the options hold only 4 KiB, and the sandbox can read them.
    let paths = [bundle.join(UPPER), bundle.join(WORK)].into_iter().chain(layers.iter().map(|layer| layer.0.clone()));
    let folders = paths.map(File::open).collect::<io::Result<Vec<_>>>()?;
    let names = Vec::from_iter(folders.iter().map(|folder| folder.as_raw_fd().to_string()));
    let user = if is_in_user_namespace()? { ",userxattr" } else { "" };
    // Without `volatile`, each unmount waits until the host's whole disk is written out.
    let options = format!(
        "upperdir={},workdir={},lowerdir={},volatile,index=off,metacopy=off,redirect_dir=nofollow{user}",
        names[0],
        names[1],
        names[2..].join(":")
    );
    std::env::set_current_dir("/proc/self/fd")?;
    mount("overlay", bundle.join(ROOTFS), "overlay", MountFlags::NODEV, CString::new(options)?.as_c_str())
        .map_err(while_trying("mount an overlay, which takes Linux 5.11 and a local disk"))?;
    std::env::set_current_dir("/")
}

/// Fills a volume with what the image has at `place`, if anything.
pub fn copy_out(bundle: &Path, place: &Path, volume: &Path) -> io::Result<()> {
    // The image's links lead only to the image's files.
    let (root, within) = (File::open(bundle.join(ROOTFS))?, ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS);
    let source = match openat2(&root, place, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty(), within) {
        Err(Errno::NOENT) => return Ok(()),
        opened => opened.map_err(while_trying(&format!("put a volume at {}", place.display())))?,
    };
    let mut copy = Command::new("cp");
    copy.args(["-a", "/proc/self/fd/0/."]).arg(volume).stdin(source).stdout(Stdio::null());
    if copy.status()?.success() { Ok(()) } else { Err(io::Error::other("cannot fill a volume")) }
}
