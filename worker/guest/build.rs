//! Tells the build script of `evalq-sandbox` where this package is, which differs between a checkout and a registry.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::metadata=folder={}", std::env::var("CARGO_MANIFEST_DIR").unwrap_or_default());
}
