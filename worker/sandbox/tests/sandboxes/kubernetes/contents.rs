//! What a pod's containers hold, which Docker would give them and here the guest has to.

use evalq_core::files::AssetKind;
use evalq_core::plan::{BuildOptions, Programs, SandboxSpec, VolumeContent};
use evalq_core::policy::Policy;
use evalq_sandbox::{Command, Sandbox, SandboxError};
use serde_json::{from_value, json};

use crate::lab::{Lab, add_file, docker, sh, shell, succeeded, tar_of, test_image};
use crate::native::registry::Registry;

async fn in_service(sandbox: &Sandbox, service: &str, text: &str) -> String {
    succeeded(sandbox.exec(Command { service: Some(service.into()), ..shell(text) }).await.unwrap())
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn containers_of_one_pod_share_only_their_bridge() {
    let test = async |lab: &Lab| {
        let web = |address: &str| {
            let command = ["python3", "-m", "http.server", "-b", address, "80"];
            let check = json!({"run": "echo > /dev/tcp/localhost/80"});
            json!({"image": test_image(), "user": "nobody", "command": command, "healthcheck": check})
        };
        let sandbox = lab.start_with(json!({"services": {"Open_1": web("0.0.0.0"), "closed": web("127.0.0.1")}})).await;
        let probe = "for host in Open_1 closed localhost; do (echo > /dev/tcp/$host/80) && echo $host; done; hostname";
        assert_eq!(sh(&sandbox, probe).await, "Open_1\nmain\n");

        sh(&sandbox, "echo '# planted' | tee -a /etc/hosts /etc/resolv.conf /dev/shm/planted; ipcmk -M 1").await;
        let look = "grep -r planted /etc/hosts /etc/resolv.conf /dev/shm; tail -n +2 /proc/sysvipc/shm; hostname";
        assert_eq!(in_service(&sandbox, "closed", look).await, "closed\n");
        assert_eq!(sh(&sandbox, "unshare -U true || grep NoNewPrivs /proc/self/status").await, "NoNewPrivs:\t1\n");
    };
    Lab::kubernetes().test(test).await;
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn volumes_and_an_agents_programs_are_filled_before_anything_runs() {
    let test = async |lab: &Lab| {
        let (folder, programs) = (tar_of(|tar| add_file(tar, "a/b", 0o644, "folder\n")), tempfile::tempdir().unwrap());
        let file = programs.path().join("tool");
        std::fs::write(&file, "echo file").unwrap();
        let service = json!({"image": test_image(), "command": ["sleep", "987"], "volumes": {"/shared": {"name": "apt"}, "/etc/skel": {}}});
        let volumes = json!({"/data": {"path": "data", "read_only": true}, "/opt/tool": {"path": "tool"}, "/etc/apt": {"name": "apt"}});
        let spec = json!({"image": test_image(), "volumes": volumes, "services": {"other": service}});
        let mut spec: SandboxSpec = from_value(spec).unwrap();
        spec.volumes["/data"].content = Some(VolumeContent { file: folder.path().into(), kind: AssetKind::Folder });
        spec.volumes["/opt/tool"].content = Some(VolumeContent { file, kind: AssetKind::File { executable: true } });
        spec.programs = Some(Programs { folder: programs.path().into(), digest: "0".into() });
        let sandbox = lab.sandboxes.start(&lab.run, &spec).await.unwrap();
        assert!(sandbox.snapshot().await.unwrap().size < 10_000);

        let (agent, state) = (Programs::FOLDER, Programs::STATE);
        let work = format!(
            "cat /data/a/b; /opt/tool; sh {agent}/tool; touch {state}/own; echo new > /etc/apt/new
            touch /data/new || touch {agent}/new || stat -c %a /etc/apt /data"
        );
        assert_eq!(sh(&sandbox, &work).await, "folder\nfile\nfile\n755\n755\n");
        let look = "cat /shared/new; ls -d /shared/apt.conf.d /etc/skel/.bashrc";
        assert_eq!(in_service(&sandbox, "other", look).await, "new\n/etc/skel/.bashrc\n/shared/apt.conf.d\n");
    };
    Lab::kubernetes().test(test).await;
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn an_image_is_pulled_and_pinned_and_only_a_registry_tells_its_command() {
    let registry = Registry::start().await;
    let steps = "ENTRYPOINT [\"sh\", \"-c\"]\nCMD [\"touch /tmp/up; sleep 987\"]\nHEALTHCHECK CMD test -e /tmp/up";
    let (on_node, pushed) = (Lab::kubernetes().build(steps).await.unwrap(), format!("{}/served", registry.address));
    for words in [&["tag", &on_node, &pushed][..], &["push", &pushed], &["rmi", &pushed]] {
        docker(words).await;
    }
    let is_refusal = |error: Option<SandboxError>, words: &str| {
        assert!(matches!(&error, Some(SandboxError::Refused(why)) if why.contains(words)), "{error:?}");
    };
    let with_service =
        |image: &str| json!({"image": test_image(), "services": {"web": {"image": image, "image_healthcheck": true}}});

    let test = async |lab: &Lab| {
        is_refusal(lab.sandboxes.pin(&pushed).await.err(), "`registries`");
        is_refusal(lab.sandboxes.check_spec(&from_value(with_service(&on_node)).unwrap()).await.err(), "`command`");
        is_refusal(lab.sandboxes.build("0", "unread".as_ref(), &BuildOptions::default(), None).await.err(), "`build`");
    };
    Lab::kubernetes().test(test).await;

    let test = async |lab: &Lab| {
        let pinned = lab.sandboxes.pin(&pushed).await.unwrap();
        assert!(pinned.starts_with(&format!("{pushed}@sha256:")), "{pinned}");
        let sandbox = lab.start_with(with_service(&pinned)).await;
        assert_eq!(in_service(&sandbox, "web", "ls /tmp").await, "up\n");
        assert_eq!(sandbox.warnings(), [""; 0]);
        is_refusal(lab.sandboxes.pin(&format!("{}/missing", registry.address)).await.err(), "cannot be pulled");
    };
    let policy = Policy { registries: Some(vec![registry.address.clone()]), ..Policy::default() };
    Lab::kubernetes().with_policy(policy).test(test).await;
}
