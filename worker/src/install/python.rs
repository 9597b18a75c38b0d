//! Installs an agent that is written in Python: an interpreter from conda-forge, which finds its libraries by relative
//! paths, and the package's wheels, which uv resolves and checks.

use std::env::consts::{ARCH, OS};
use std::fs;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context as _, anyhow};
use evalq_core::blocking::blocking;
use evalq_core::plan::{Package, Programs};
use jiff::SignedDuration;
use tokio::process::Command;

use super::index::Index;
use super::{InstallError, archive, digest};

pub const LOCK: &str = include_str!("python.lock");
const LIBRARY: &str = "lib/python3.12";
const UV_VERSION: &str = "0.14.0";
/// For x86-64 and Arm.
const UV_WHEELS: [&str; 2] = [
    "db600d1278ae358b79cad74f956e1e147a9d234303dbf67c2749bb9f0446bb66",
    "8e0f49f43a6b8dffa1101e53543e751f8ef2b89e2554b820dfd556bc4a4ae3c3",
];
/// Dependencies are taken as they stood this long after the agent's release, so that every host gets the same.
const SETTLING_TIME: SignedDuration = SignedDuration::from_hours(24);

pub fn uv() -> Package {
    let sha256 = UV_WHEELS.map(String::from).into();
    Package { name: "uv".into(), version: UV_VERSION.into(), sha256, ..Package::default() }
}

/// Gives a hash of all that it installed. `requirements.txt` in the folder lists the wheels.
pub async fn install(package: &Package, uv: &Programs, folder: &Path) -> Result<String, InstallError> {
    let index = Index::of_user()?;
    let release = index.release(package).await?;
    install_interpreter(&index, folder).await?;

    let work = tempfile::tempdir_in(folder)?;
    let (python, packages) = (folder.join("bin/python"), work.path().join("packages"));
    let uv = |action: &str| {
        let mut command = Command::new(uv.folder.join(format!("uv-{UV_VERSION}.data/scripts/uv")));
        command.env_clear().envs(std::env::vars_os().filter(|(name, _)| !name.as_encoded_bytes().starts_with(b"UV_")));
        // In variables, since they may hold passwords.
        if let Some((main, extra)) = index.settings.indexes.split_last() {
            let extra = Vec::from_iter(extra.iter().map(|url| url.as_str())).join(" ");
            command.env("UV_DEFAULT_INDEX", main.as_str()).envs((!extra.is_empty()).then_some(("UV_INDEX", extra)));
        }
        command.envs(index.settings.certificates.iter().map(|file| ("SSL_CERT_FILE", file)));
        command.env("UV_HTTP_TIMEOUT", "300").current_dir(work.path());
        command.args(["pip", action, "--quiet", "--no-config", "--system-certs", "--cache-dir", "cache"]);
        command.args(["--only-binary", ":all:", "--python"]).arg(&python);
        // The oldest that most images and wheels both have, and not this host's.
        command.args(["--python-platform", &format!("{ARCH}-manylinux_2_28")]);
        command
    };

    fs::write(work.path().join("wanted.txt"), package.to_string())?;
    fs::write(work.path().join("unwanted.txt"), package.without.join("\n"))?;
    let mut resolve = uv("compile");
    resolve.args(["wanted.txt", "--excludes", "unwanted.txt", "--generate-hashes", "--no-header", "--no-annotate"]);
    resolve.args(["--no-emit-package", &package.name, "--output-file", "dependencies.txt"]);
    let released = release.0.iter().filter_map(|wheel| wheel.uploaded?.checked_add(SETTLING_TIME).ok()).max();
    resolve.args(released.map(|time| format!("--exclude-newer={time}")));
    run("resolve the dependencies", resolve).await?;

    let hashes = String::from_iter(release.0.iter().map(|wheel| format!(" --hash=sha256:{}", wheel.sha256)));
    let requirements = format!("{package}{hashes}\n{}", fs::read_to_string(work.path().join("dependencies.txt"))?);
    let listed = folder.join("requirements.txt");
    fs::write(&listed, &requirements)?;
    let mut install = uv("install");
    install.args(["--no-deps", "--require-hashes", "--requirements"]).arg(listed).arg("--target").arg(&packages);
    run("install the wheels", install).await?;

    // The mount is read-only, so each start would compile it all again. Some wheels hold files that do not compile.
    let mut compile = Command::new(&python);
    compile.args(["-I", "-S", "-m", "compileall", "-qq", "-f", "-j0", "--invalidation-mode=unchecked-hash"]);
    compile.arg(folder.join(LIBRARY)).arg(&packages);
    let _ = run("compile", compile).await;

    // Last, since from here on this Python would run the packages' `.pth` files.
    let site = folder.join(LIBRARY).join("site-packages");
    blocking(move || fs::remove_dir_all(&site).and_then(|()| fs::rename(packages, site)).and_then(|()| work.close()))
        .await?;
    Ok(digest(&format!("{ARCH}\n{LOCK}{requirements}")))
}

async fn install_interpreter(index: &Index, folder: &Path) -> Result<(), InstallError> {
    let platform = match (OS, ARCH) {
        ("linux", "x86_64") => "linux-64/",
        ("linux", "aarch64") => "linux-aarch64/",
        _ => return Err(InstallError::Refused("an agent in Python needs a Linux host, on x86-64 or Arm".into())),
    };
    for line in LOCK.lines() {
        let Some((path, sha256)) = line.split_once(' ').filter(|_| line.starts_with(platform)) else { continue };
        let url = index.settings.conda_forge.join(path).context("conda-forge's address takes no path")?;
        let (file, folder) = (index.client.file(&url, sha256, folder).await?, folder.to_owned());
        blocking(move || archive::unpack_conda(file, &folder)).await?;
    }
    Ok(())
}

async fn run(action: &str, mut command: Command) -> anyhow::Result<()> {
    let done = command.stdin(Stdio::null()).kill_on_drop(true).output().await;
    let done = done.with_context(|| format!("cannot {action}"))?;
    let printed = String::from_utf8_lossy(&done.stderr);
    let printed = String::from_iter(printed.trim().chars().take(2000));
    if done.status.success() { Ok(()) } else { Err(anyhow!("cannot {action} ({}): {printed}", done.status)) }
}
