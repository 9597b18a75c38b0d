//! Compiles `guest/` into the static Linux program that evalq carries inside itself and starts in every sandbox.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, error::Error, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=guest");
    let program = PathBuf::from(env::var("OUT_DIR")?).join("guest");
    let rustc = env::var("RUSTC")?;
    let musl = format!("{}-unknown-linux-musl", env::var("CARGO_CFG_TARGET_ARCH")?);

    let mut compile = Command::new(&rustc);
    compile.args(["guest/main.rs", "--edition=2024", "--crate-name=evalq_guest", "-o"]).arg(&program);
    compile.args(["-Copt-level=s", "-Cpanic=abort", "-Cstrip=symbols", "-Ccodegen-units=1"]);
    compile.args(["-Ctarget-feature=+crt-static", "-Crelocation-model=static"]);
    if is_installed(&rustc, &musl)? {
        compile.args(["--target", &musl, "-Clinker=rust-lld"]);
    } else if env::var("CARGO_CFG_TARGET_OS")? == "linux" {
        compile.args(["--target", &env::var("TARGET")?]);
        compile.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    } else {
        // Evals with no sandbox still work, and starting a sandbox says what to install.
        return Ok(fs::write(program, [])?);
    }
    if !compile.status()?.success() {
        return Err(
            format!("cannot build the sandbox guest; with no static libc, run `rustup target add {musl}`").into()
        );
    }
    Ok(())
}

fn is_installed(rustc: &str, target: &str) -> Result<bool, Box<dyn Error>> {
    let folder = Command::new(rustc).args(["--print=target-libdir", "--target", target]).output()?.stdout;
    Ok(Path::new(String::from_utf8(folder)?.trim()).is_dir())
}
