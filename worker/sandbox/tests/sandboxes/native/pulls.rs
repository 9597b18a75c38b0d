//! Layers from a registry, which are untrusted, and the cache that holds them.

use std::io::Write;
use std::process::Command;

use evalq_core::plan::Size;
use evalq_core::policy::Policy;
use evalq_core::runtime::{RuntimeSettings, SandboxRuntime};
use evalq_sandbox::SandboxError;
use futures::future::join_all;
use serde_json::json;
use tar::EntryType::{self, Block, Char, Directory, Fifo, Link, Regular, Symlink};

use super::registry::{Registry, digest};
use crate::lab::{Lab, MIB, docker, sh, test_image, until};

type Layer = (String, Vec<u8>);

/// Each entry has its name as written, and its content or target.
fn layer(entries: &[(EntryType, &str, &str)]) -> Layer {
    let mut builder = tar::Builder::new(Vec::new());
    for &(kind, name, text) in entries {
        let (mut header, content) = (tar::Header::new_gnu(), if kind == Regular { text } else { "" });
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        if matches!(kind, Link | Symlink) {
            header.set_link_name_literal(text).unwrap();
        }
        header.set_entry_type(kind);
        header.set_size(content.len() as u64);
        header.set_mode(0o2755);
        header.set_uid(7);
        header.set_mtime(1000);
        header.set_cksum();
        builder.append(&header, content.as_bytes()).unwrap();
    }
    let tar = builder.into_inner().unwrap();
    (digest(&tar), tar)
}

/// This host's shell and a few tools, with their libraries.
fn base() -> Layer {
    let tools = "/bin/sh /bin/cat /bin/ls /usr/bin/stat";
    let pack = format!("tar ch --owner=0 --group=0 {tools} $(ldd {tools} | grep -o '/lib[^ ]*' | sort -u)");
    let tar = Command::new("sh").args(["-c", &pack]).output().unwrap().stdout;
    (digest(&tar), tar)
}

async fn with_cache(bytes: u64, test: impl AsyncFnOnce(&Lab, &Registry)) {
    let (folder, registry) = (tempfile::tempdir().unwrap(), Registry::start().await);
    let policy = Policy { registries: Some(vec![registry.address.clone()]), ..Policy::default() };
    let lab = Lab::native_in(folder.path().into(), Some(Size(bytes))).with_policy(policy);
    let test = async |lab: &Lab| {
        test(lab, &registry).await;
        lab.sandboxes.drain().await;
        until(async || lab.native_folders("work").is_empty()).await;
    };
    lab.test(test).await;
}

#[tokio::test]
async fn layers_are_stacked_with_their_deletions_and_pinned_by_digest() {
    let test = async |lab: &Lab, registry: &Registry| {
        let lower = layer(&[(Regular, "a/gone", ""), (Regular, "a/kept", "low"), (Regular, "b/hidden", "")]);
        let upper = layer(&[
            (Regular, "a/.wh.gone", ""),
            (Directory, "b/", ""),
            (Regular, "./b/new", "high"),
            (Regular, "b/.wh..wh..opq", ""),
            (Link, "b/same", "b/new"),
            (Fifo, "b/pipe", ""),
            (Symlink, "etc/resolv.conf", "/run/nowhere/resolv.conf"),
        ]);
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        gzip.write_all(&lower.1).unwrap();
        let (lower, upper) = ((lower.0, gzip.finish().unwrap()), (upper.0, zstd::encode_all(&upper.1[..], 1).unwrap()));
        let unpadded = layer(&[(Regular, "last", "x")]).1[..513].to_vec();
        let name = registry
            .push("stack", vec![base(), (digest(&unpadded), unpadded), layer(&[]), lower, layer(&[]), upper])
            .await;

        let forbidden = lab.with_policy(Policy::default()).sandboxes.pin(&name).await;
        assert!(matches!(&forbidden, Err(SandboxError::Refused(why)) if why.contains("registries")), "{forbidden:?}");
        let others = [(); 3].map(|()| lab.with_policy(Policy::default().for_embedded()));
        let pins = join_all(others.iter().map(|other| other.sandboxes.pin(&name))).await;
        let pinned = lab.sandboxes.pin(&name).await.unwrap();
        assert!(pinned.starts_with(&format!("{name}@sha256:")) && pins.into_iter().all(|pin| pin.unwrap() == pinned));

        let sandbox = lab.start_with(json!({"image": pinned, "network": "none"})).await;
        let seen = sh(&sandbox, "echo $FROM; ls -A /a /b; cat /a/kept /b/same; stat -c ' %u %a %Y %h' /b /b/new").await;
        assert_eq!(seen, "registry\n/a:\nkept\n\n/b:\nnew\npipe\nsame\nlowhigh 7 2755 1000 2\n 7 2755 1000 2\n");
        let missing = lab.sandboxes.pin(&format!("{}/missing", registry.address)).await;
        assert!(matches!(missing, Err(SandboxError::Refused(_))), "{missing:?}");
    };
    with_cache(100 * MIB, test).await;
}

#[tokio::test]
async fn a_layer_may_delete_a_folder_and_then_fill_it() {
    let test = async |lab: &Lab, registry: &Registry| {
        let lower = layer(&[(Regular, "a/old", ""), (Regular, "a/b/old", "")]);
        let upper = layer(&[(Regular, ".wh.a", ""), (Regular, "a/b/new", "")]);
        let sandbox =
            lab.start_with(json!({"image": registry.push("refilled", vec![base(), lower, upper]).await})).await;
        assert_eq!(sh(&sandbox, "ls -A /a /a/b").await, "/a:\nb\n\n/a/b:\nnew\n");
    };
    with_cache(100 * MIB, test).await;
}

#[tokio::test]
async fn an_image_that_is_too_large_for_the_cache_runs_in_docker_under_auto() {
    let test = async |lab: &Lab, registry: &Registry| {
        let name = registry.push("large", vec![base(), layer(&[(Regular, "from", &registry.address)])]).await;
        let policy = Policy { registries: Some(vec![registry.address.clone()]), ..Policy::default() };
        let auto = Lab::on(RuntimeSettings { runtime: SandboxRuntime::Auto, ..lab.settings.clone() });
        let test = async |auto: &Lab| {
            for image in [auto.sandboxes.pin(&name).await.unwrap(), test_image()] {
                let sandbox = auto.start_with(json!({"image": image})).await;
                assert_eq!(auto.containers().await.len(), 1);
                sh(&sandbox, "true").await;
                drop(sandbox);
                auto.sandboxes.drain().await;
            }
        };
        auto.with_policy(policy).test(test).await;
        docker(&["rmi", &name]).await;
        let refused = lab.sandboxes.pin(&test_image()).await;
        assert!(matches!(&refused, Err(SandboxError::Refused(why)) if why.contains("image_cache")), "{refused:?}");
    };
    with_cache(MIB, test).await;
}

#[tokio::test]
async fn a_layer_reaches_nothing_outside_itself() {
    let test = async |lab: &Lab, registry: &Registry| {
        let outside = tempfile::tempdir().unwrap();
        let (folder, up) = (outside.path().to_str().unwrap(), "../".repeat(12));
        std::fs::write(outside.path().join("secret"), "the host's").unwrap();
        let [dotted, absolute] = [format!("{up}{folder}/dotted"), format!("{folder}/absolute")];
        let hostile = layer(&[
            (Regular, &dotted, ""),
            (Regular, &absolute, ""),
            (Symlink, "way", folder),
            (Regular, "way/linked", ""),
            (Regular, "way/.wh.secret", ""),
            (Block, "disk", ""),
            (Char, "bin/cat", ""),
        ]);
        let sandbox = lab.start_with(json!({"image": registry.push("hostile", vec![base(), hostile]).await})).await;
        assert_eq!(sh(&sandbox, "test ! -e /disk; cd /way; cat absolute dotted linked; test ! -e secret").await, "");

        let (honest, cut) = (layer(&[(Regular, "a", "honest")]), base().1[..5000].to_vec());
        for (repository, bad, words) in [
            ("link", layer(&[(Link, "stolen", &format!("{folder}/secret"))]), "stolen"),
            ("forged", (honest.0.clone(), layer(&[(Regular, "a", "forged")]).1), "does not match its digest"),
            ("path", (format!("sha256:{up}x"), honest.1.clone()), "is not the digest"),
            ("cut", (digest(&cut), cut), "cannot be unpacked"),
            ("bomb", (digest(b"bomb"), zstd::encode_all(&vec![0; 21 << 20][..], 1).unwrap()), "image_cache"),
        ] {
            let refused = lab.sandboxes.pin(&registry.push(repository, vec![bad]).await).await;
            assert!(matches!(&refused, Err(SandboxError::Refused(why)) if why.contains(words)), "{refused:?}");
        }
        let sandbox = lab.start_with(json!({"image": registry.push("honest", vec![base(), honest]).await})).await;
        assert_eq!(sh(&sandbox, "cat /a").await, "honest");
        assert_eq!(std::fs::read_dir(folder).unwrap().count(), 1);
    };
    with_cache(20 * MIB, test).await;
}

#[tokio::test]
async fn the_cache_drops_its_oldest_layers_and_none_that_is_in_use() {
    let test = async |lab: &Lab, registry: &Registry| {
        let mut images = Vec::new();
        for name in ["a", "b", "c", "d"] {
            let large = layer(&[(Regular, "large", &name.repeat(10 << 20)), (Regular, "name", name)]);
            images.push(json!({"image": registry.push(name, vec![base(), large]).await}));
        }
        let oldest = lab.start_with(images[0].clone()).await;
        for image in &images[1..] {
            drop(lab.start_with(image.clone()).await);
            lab.sandboxes.drain().await;
        }
        assert_eq!(lab.native_folders("layers").len(), 3);
        assert_eq!(sh(&oldest, "cat /name").await, "a");
        assert_eq!(sh(&lab.start_with(images[1].clone()).await, "cat /name").await, "b");
    };
    with_cache(29 * MIB, test).await;
}

#[tokio::test]
async fn a_pull_can_be_tried_again_when_the_token_server_is_away() {
    let tokens = Registry::start().await;
    // Its answer for this path is no token, and no refusal either.
    let realm = format!("http://{}/token", tokens.address);
    let registry = Registry::with_auth(json!({"silly": {"realm": realm, "service": "test"}})).await;
    let policy = Policy { registries: Some(vec![registry.address.clone()]), ..Policy::default() };
    let test = async |lab: &Lab| {
        let failure = lab.try_start(json!({"image": format!("{}/any", registry.address)})).await.err();
        assert!(matches!(failure, Some(SandboxError::Infrastructure(_))), "{failure:?}");
    };
    Lab::native().with_policy(policy).test(test).await;
}
