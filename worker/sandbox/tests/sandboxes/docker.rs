//! What is particular to containers: images of all kinds, and what happens to them from outside.

use axum::http::StatusCode;
use evalq_core::policy::Policy;
use evalq_sandbox::{Command, Content, SandboxError, Sandboxes};
use futures::future::join_all;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::lab::{Lab, MIB, add_file, docker, sh, shell, succeeded, tar_of, test_image, until, until_exists};
use crate::snapshots::{copy_of, inventory};

#[tokio::test]
async fn changes_deep_in_the_image_and_its_volumes_are_never_missed() {
    let test = async |lab: &Lab| {
        let steps = "RUN mkdir -p /var/lib/data/a/x /var/lib/data/b && echo a > /var/lib/data/a/x/f && echo b > /var/lib/data/b/f
            VOLUME /var/lib/data";
        let spec = json!({"image": lab.build(steps).await.unwrap()});
        let sandbox = lab.start_with(spec.clone()).await;
        let paths = "/usr/share /var/lib /etc/apt /usr/bin/ta[ci]* /opt";
        // Looking first fills the caches that could hide a change.
        inventory(&sandbox, paths).await;
        assert!(sandbox.snapshot().await.unwrap().size < 10_000);

        let work = "f=/usr/share/doc/bash/copyright; touch -r $f /tmp/time; printf X 1<> $f; touch -r /tmp/time $f
            echo >> /var/lib/dpkg/status; chmod 600 /usr/share/doc/dash/copyright; chown 7:8 /usr/share/doc/sed
            rm /usr/bin/tac; rm -r /etc/apt; mkdir /etc/apt; mv /usr/share/doc/grep /opt/moved
            rm -r /usr/share/doc/gzip; ln -s sed /usr/share/doc/gzip; cd /var/lib/data; mv a c; mv b a; mv c b";
        sh(&sandbox, work).await;
        sandbox.put(None, "/bin/tack", Content::Bytes("".into())).await.unwrap();
        let copy = copy_of(lab, &sandbox, spec).await;
        let (expected, actual) = (inventory(&sandbox, paths).await, inventory(&copy, paths).await);
        let differences: Vec<_> = expected.lines().zip(actual.lines()).filter(|(a, b)| a != b).take(5).collect();
        assert!(expected == actual && actual.contains("/usr/bin/tack"), "{differences:#?}");
    };
    Lab::docker().test(test).await;
}

#[tokio::test]
async fn an_image_may_have_only_sh_a_user_and_an_entrypoint() {
    let test = async |lab: &Lab| {
        let steps = "RUN rm /bin/bash && useradd -m -G audio agent\nUSER agent\nWORKDIR /home/agent\nENV FROM=image
            ENTRYPOINT [\"false\"]\nCMD [\"no\"]";
        let sandbox = lab.start_with(json!({"image": lab.build(steps).await.unwrap(), "cpus": 9999})).await;
        let seen = sh(&sandbox, "echo ${0##*/} $(id -Gn) $PWD $HOME $FROM").await;
        assert_eq!(seen, "sh agent audio /home/agent /home/agent image\n");
        assert_eq!(
            succeeded(sandbox.exec(Command { user: Some("root".into()), ..shell("id -u") }).await.unwrap()),
            "0\n"
        );
        assert!(matches!(lab.try_start(json!({"user": "stranger"})).await, Err(SandboxError::Refused(_))));
    };
    Lab::docker().test(test).await;
}

#[tokio::test]
async fn an_agent_that_removes_its_shell_breaks_the_sandbox_and_keeps_its_files() {
    let test = async |lab: &Lab| {
        let sandbox = lab.start().await;
        sh(&sandbox, "echo 42 > answer; rm /bin/bash /bin/sh").await;
        assert!(matches!(sandbox.exec(shell("true")).await, Err(SandboxError::Broken(_))));
        let clean = lab.start().await;
        clean.restore(&sandbox.snapshot().await.unwrap().file, Some(&["answer".into()])).await.unwrap();
        assert_eq!(sh(&clean, "cat answer").await, "42\n");
    };
    Lab::docker().test(test).await;
}

#[tokio::test]
async fn an_agent_that_gets_the_guest_killed_for_memory_breaks_the_sandbox() {
    let test = async |lab: &Lab| {
        let sandbox = lab.start_with(json!({"memory": 32 * MIB})).await;
        sh(&sandbox, "! prlimit --pid 1 --cpu=0").await;
        let hog = "echo 1000 > /proc/1/oom_score_adj; echo 0 > /proc/self/oom_score_adj; head -c 60000000 /dev/zero > /dev/shm/fill";
        let ended = sandbox.exec(shell(hog)).await;
        assert!(matches!(&ended, Err(SandboxError::Broken(why)) if why.contains("out of memory")), "{ended:?}");
    };
    Lab::docker().test(test).await;
}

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
async fn a_start_that_is_abandoned_leaves_nothing() {
    let test = async |lab: &Lab| {
        let never_healthy =
            json!({"image": test_image(), "command": ["sleep", "987"], "healthcheck": {"run": "false"}});
        tokio::select! {
            _ = lab.try_start(json!({"services": {"slow": never_healthy}})) => panic!("it cannot have started"),
            () = until(async || !lab.containers().await.is_empty()) => {}
        }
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
async fn setuid_programs_work_only_with_dockers_defaults_and_where_the_policy_allows() {
    let test = async |lab: &Lab| {
        let image = lab.build("RUN install -m 4755 /usr/bin/env /usr/bin/as-root").await.unwrap();
        let spec = |image: &str, user, defaults| json!({"image": image, "user": user, "docker_defaults": defaults});
        assert_eq!(sh(&lab.start_with(spec(&image, "nobody", false)).await, "as-root id -u").await, "65534\n");
        let sandbox = lab.start_with(spec(&image, "nobody", true)).await;
        let as_root = "as-root setpriv --reuid=0 --regid=0 --clear-groups sh -c 'id -u; kill -9 1
            for part in mem environ fd/0; do head -c0 /proc/1/$part && echo $part; done; prlimit --pid 1 --cpu=0 || echo safe'";
        assert_eq!(sh(&sandbox, as_root).await, "0\nsafe\n");
        let threads = "import threading as t; t.stack_size(65536); e = t.Event()
[t.Thread(target=e.wait).start() for _ in range(1100)]; e.set()";
        sh(&sandbox, &format!("python3 -c '{threads}'")).await;

        let cluster = lab.with_policy(Policy::default());
        let on_cluster = async |lab: &Lab| {
            let refused = lab.try_start(spec(&image, "nobody", true)).await.err().unwrap().to_string();
            assert!(refused.contains("/as-root") && refused.contains("setuid = true"), "{refused}");
            let as_nobody = Command { user: Some("nobody".into()), ..shell("true") };
            let later = lab.start_with(spec(&image, "root", true)).await.exec(as_nobody).await;
            assert!(matches!(later, Err(SandboxError::Refused(_))), "{later:?}");
            for needs_none in [spec(&image, "root", true), spec(&test_image(), "nobody", true)] {
                sh(&lab.start_with(needs_none).await, "grep -q 'NoNewPrivs:.1' /proc/self/status").await;
            }
        };
        cluster.test(on_cluster).await;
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
