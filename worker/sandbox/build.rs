//! Compiles `evalq-guest` into the static Linux programs that evalq embeds. Stable Cargo cannot depend on a program for
//! another target, so this runs a second Cargo.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, error::Error, fs};

/// Each with its own flags.
const PROGRAMS: [(&str, &[&str]); 3] = [("guest", &[]), ("shim", &[]), ("loader", &["-Clink-arg=--entry=start"])];
const PROFILE: [&str; 6] =
    ["inherits='release'", "opt-level='s'", "lto=true", "codegen-units=1", "panic='abort'", "strip='symbols'"];

fn main() -> Result<(), Box<dyn Error>> {
    let (source, out) = (PathBuf::from(env::var("DEP_EVALQ_GUEST_FOLDER")?), PathBuf::from(env::var("OUT_DIR")?));
    for input in ["Cargo.toml", "src", "program", "shim"] {
        println!("cargo::rerun-if-changed={}", source.join(input).display());
    }
    let musl = format!("{}-unknown-linux-musl", env::var("CARGO_CFG_TARGET_ARCH")?);
    let (target, linker) = if is_installed(&musl)? {
        (musl.clone(), Some("rust-lld".into()))
    } else if env::var("CARGO_CFG_TARGET_OS")? == "linux" {
        (env::var("TARGET")?, env::var("RUSTC_LINKER").ok())
    } else {
        // Evals with no sandbox still work, and starting a sandbox says what to install.
        return Ok(PROGRAMS.iter().try_for_each(|(program, _)| fs::write(out.join(program), []))?);
    };
    let mut flags = vec!["-Ctarget-feature=+crt-static".to_owned(), "-Crelocation-model=static".to_owned()];
    flags.extend(linker.map(|linker| format!("-Clinker={linker}")));

    let build = out.join("target");
    for (program, own_flags) in PROGRAMS {
        let mut cargo = Command::new(env::var("CARGO")?);
        cargo.current_dir(&source).args([
            "rustc",
            "--locked",
            "--example",
            program,
            "--profile=guest",
            "--target",
            &target,
        ]);
        cargo.args(PROFILE.map(|setting| format!("--config=profile.guest.{setting}"))).arg("--").args(own_flags);
        // The outer Cargo has locked its own folders, and its flags and linter are for another program.
        cargo.env("CARGO_TARGET_DIR", &build).env("CARGO_BUILD_BUILD_DIR", &build);
        cargo.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")).env_remove("RUSTC_WORKSPACE_WRAPPER");
        if !cargo.status()?.success() {
            return Err(
                format!("cannot build the sandbox guest; with no static libc, run `rustup target add {musl}`").into()
            );
        }
        fs::copy(build.join(&target).join("guest/examples").join(program), out.join(program))?;
    }
    Ok(())
}

fn is_installed(target: &str) -> Result<bool, Box<dyn Error>> {
    let folder = Command::new(env::var("RUSTC")?).args(["--print=target-libdir", "--target", target]).output()?.stdout;
    Ok(Path::new(String::from_utf8(folder)?.trim()).is_dir())
}
