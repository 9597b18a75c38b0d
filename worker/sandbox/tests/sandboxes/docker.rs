//! What is particular to Docker: its builds and pulls, and what happens to a container from outside.

use axum::http::StatusCode;
use evalq_core::policy::Policy;
use evalq_sandbox::{SandboxError, Sandboxes};
use futures::future::join_all;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::lab::{Lab, MIB, add_file, docker, sh, shell, tar_of, test_image, until_exists};

#[tokio::test]
async fn a_container_removed_from_outside_is_an_infrastructure_error() {
    let test = async |lab: &Lab| {
        let sandbox = lab.start_with(json!({"memory": 32 * MIB})).await;
        // An earlier shortage of memory must not shift the blame to the agent.
        sandbox.exec(shell("python3 -c 'b\"x\" * 99_000_000'")).await.unwrap();
        let remove = async {
            until_exists(&sandbox, "begun").await;
            docker(&["rm", "--force", &lab.containers().await[0]]).await;
        };
        let running = tokio::join!(sandbox.exec(shell("touch begun; sleep 987")), remove).0;
        assert!(matches!(running, Err(SandboxError::Infrastructure(_))), "{running:?}");
        assert!(matches!(sandbox.snapshot().await, Err(SandboxError::Infrastructure(_))));
    };
    Lab::docker().test(test).await;
}

#[tokio::test]
async fn a_sweep_removes_only_what_its_owner_has_left() {
    let test = async |lab: &Lab| {
        let sandbox = lab.start().await;
        let live = lab.containers().await.remove(0);
        let owner = docker(&["inspect", "--format={{index .Config.Labels \"evalq.owner\"}}", &live]).await;
        let run = format!("--label=evalq.run={}", lab.run);
        let leave = async |owner: String, start_by: i64| {
            let (owner, start_by) =
                (format!("--label=evalq.owner={owner}"), format!("--label=evalq.start_by={start_by}"));
            let name = format!("evalq-test-{}", rand::random::<u64>());
            let network = docker(&["network", "create", "--internal", &run, &owner, &start_by, &name]).await;
            let container = docker(&["create", &run, &owner, &start_by, &test_image(), "true"]).await;
            docker(&["volume", "create", &run, &owner, &start_by, &name]).await;
            (container[..12].to_string(), network[..12].to_string(), name)
        };
        // The same pid with another start time is an earlier process.
        leave(format!("{owner}0"), i64::MAX).await;
        leave(format!("out-of-sight-{owner}"), 1).await;
        let (foreign, foreign_network, foreign_volume) = leave(format!("out-of-sight-{owner}"), i64::MAX).await;

        Sandboxes::new("another", Policy::default(), lab.settings.clone()).sweep().await;
        assert_eq!(lab.containers().await, [foreign.clone(), live]);
        assert_eq!(lab.networks().await, std::slice::from_ref(&foreign_network));
        assert_eq!(lab.volumes().await, std::slice::from_ref(&foreign_volume));
        sh(&sandbox, "true").await;
        docker(&["volume", "rm", &foreign_volume]).await;
        docker(&["rm", &foreign]).await;
        docker(&["network", "rm", &foreign_network]).await;
    };
    Lab::docker().test(test).await;
}

#[tokio::test]
async fn a_build_runs_once_and_a_failed_one_says_why() {
    let test = async |lab: &Lab| {
        let steps = format!("RUN echo {} > /run-id", lab.run);
        let other_evalq = Lab::docker();
        let built = join_all([lab, lab, &other_evalq].map(|lab| async {
            let image = lab.build(&steps).await.unwrap();
            (lab.sandboxes.pin(&image).await.unwrap(), image)
        }))
        .await;
        assert!(built.iter().all(|it| *it == built[0]), "{built:?}");
        docker(&["rmi", &built[0].1]).await;

        let failed = lab.build("RUN echo $((6 * 7))x; false").await;
        assert!(matches!(&failed, Err(SandboxError::Refused(why)) if why.contains("42x")), "{failed:?}");
        let cluster = lab.with_policy(Policy::default()).sandboxes;
        assert!(matches!(
            cluster.build("0", "unread".as_ref(), &Default::default(), None).await,
            Err(SandboxError::Refused(_))
        ));
        for name in ["evalq-no-such-image", "", "../containers", "Not An Image", "UPPER"] {
            assert!(matches!(cluster.pin(name).await, Err(SandboxError::Refused(_))), "{name}");
        }
    };
    Lab::docker().test(test).await;
}

#[tokio::test]
async fn an_image_is_pulled_if_the_policy_allows_and_pinned_by_its_digest() {
    let digest = |bytes: &[u8]| format!("sha256:{}", hex::encode(Sha256::digest(bytes)));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let registry = listener.local_addr().unwrap().to_string();
    let layer = std::fs::read(tar_of(|builder| add_file(builder, "from", 0o644, &registry))).unwrap();
    let config =
        json!({"os": "linux", "rootfs": {"type": "layers", "diff_ids": [digest(&layer)]}}).to_string().into_bytes();
    let part = |kind: &str, bytes: &[u8]| json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": digest(bytes), "size": bytes.len()});
    let media_type = "application/vnd.oci.image.manifest.v1+json";
    let manifest = json!({"schemaVersion": 2, "mediaType": media_type, "config": part("config.v1+json", &config), "layers": [part("layer.v1.tar", &layer)]});
    let manifest = manifest.to_string().into_bytes();
    let pinned = format!("{registry}/tiny@{}", digest(&manifest));

    let mut routes = axum::Router::new().route("/v2/", axum::routing::get(StatusCode::OK));
    let blobs = [config, layer].map(|blob| (format!("blobs/{}", digest(&blob)), blob));
    let manifests = ["latest".into(), digest(&manifest)].map(|name| (format!("manifests/{name}"), manifest.clone()));
    for (path, body) in blobs.into_iter().chain(manifests) {
        routes = routes.route(&format!("/v2/tiny/{path}"), axum::routing::get(([("content-type", media_type)], body)));
    }
    let unknown = axum::Json(json!({"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]}));
    tokio::spawn(axum::serve(listener, routes.fallback((StatusCode::NOT_FOUND, unknown))).into_future());

    let name = format!("{registry}/tiny");
    assert!(matches!(Lab::docker().sandboxes.pin(&name).await, Err(SandboxError::Refused(_))));
    let allowed =
        Lab::docker().with_policy(Policy { registries: Some(vec![registry.clone()]), ..Policy::default() }).sandboxes;
    assert_eq!(allowed.pin(&name).await.unwrap(), pinned);
    docker(&["rmi", &name]).await;
    let missing = allowed.pin(&format!("{registry}/missing")).await;
    assert!(matches!(missing, Err(SandboxError::Refused(_))), "{missing:?}");
}
