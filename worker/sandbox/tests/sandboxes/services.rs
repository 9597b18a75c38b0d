//! Services, and the networks that sandboxes get.

use std::net::{Ipv4Addr, TcpListener};

use evalq_sandbox::{Command, Content, SandboxError};
use serde_json::{Value, json};

use crate::lab::{Lab, docker, sh, shell, succeeded, test_image, until, until_quiet};

fn service(command: &str, healthcheck: &str) -> Value {
    json!({"image": test_image(), "command": ["bash", "-c", command], "healthcheck": {"run": healthcheck}})
}

crate::with_an_image!(
    services_start_in_order_and_are_reached_by_name,
    a_service_that_fails_says_why,
    a_shared_volume_starts_as_the_first_image_that_has_files_there,
    a_lone_container_needs_no_docker_network_and_keeps_its_hosts_file,
);

async fn services_start_in_order_and_are_reached_by_name(lab: &Lab) {
    let mut client = service("echo > /dev/tcp/web/8000 && touch /tmp/ok && sleep 987", "test -e /tmp/ok");
    client["depends_on"] = json!(["web"]);
    let web = service("cd /srv; exec python3 -m http.server", "echo > /dev/tcp/localhost/8000");
    let sandbox = lab.start_with(json!({"services": {"client": client, "web": web}})).await;
    assert!(sandbox.warnings().iter().all(|warning| !warning.contains("DNS")));
    sh(&sandbox, r"grep -E '^::1\s+localhost\s' /etc/hosts").await;

    sandbox.put(Some("web"), "/srv/page", Content::Bytes("served".into())).await.unwrap();
    sandbox.interrupt().await;
    let fetch = "python3 -c 'import urllib.request as u; print(u.urlopen(\"http://web:8000/page\").read())'";
    assert_eq!(sh(&sandbox, fetch).await, "b'served'\n");
    let inside = Command { service: Some("web".into()), ..shell("cat /srv/page; getent hosts main > /dev/null") };
    assert_eq!(succeeded(sandbox.exec(inside).await.unwrap()), "served");
    assert!(sandbox.has_background().await.unwrap() && !sandbox.snapshot().await.unwrap().exact);
}

async fn a_service_that_fails_says_why(lab: &Lab) {
    let crashed = lab.try_start(json!({"services": {"db": service("echo no disk; exit 3", "false")}})).await.err();
    assert!(matches!(&crashed, Some(SandboxError::Refused(why)) if why.contains("no disk")), "{crashed:?}");

    // Long output is cut, here inside a passed value.
    let loud = service(&format!("yes '{}' | head -n 999; exit 3", env!("CARGO_MANIFEST_DIR")), "false");
    let crashed = lab.try_start(json!({"pass_env": ["CARGO_MANIFEST_DIR"], "services": {"db": loud}})).await.err();
    let Some(SandboxError::Refused(why)) = crashed else { panic!("{crashed:?}") };
    assert!(why.contains("[redacted]") && why.replace("[redacted]", "").trim_end().ends_with("exit code 3"), "{why}");

    let mut slow = service("sleep 987", "false");
    slow["healthcheck"]["timeout"] = json!(0.3);
    let unhealthy = lab.try_start(json!({"services": {"db": slow}})).await.err();
    assert!(
        matches!(&unhealthy, Some(SandboxError::Infrastructure(why)) if why.to_string().contains("healthy")),
        "{unhealthy:?}"
    );
}

async fn a_shared_volume_starts_as_the_first_image_that_has_files_there(lab: &Lab) {
    let at =
        |place: &str| json!({"image": test_image(), "command": ["sleep", "987"], "volumes": {place: {"name": "one"}}});
    let services = json!({"first": at("/etc/skel"), "second": at("/etc/apt")});
    let sandbox = lab.start_with(json!({"volumes": {"/shared": {"name": "one"}}, "services": services})).await;
    sh(&sandbox, "test -e /shared/.bashrc; test ! -e /shared/apt.conf.d").await;
}

async fn a_lone_container_needs_no_docker_network_and_keeps_its_hosts_file(lab: &Lab) {
    let sandbox = lab.start_with(json!({"network": "public"})).await;
    assert_eq!(lab.networks().await, [""; 0]);
    sh(&sandbox, "echo '127.0.0.9 added' >> /etc/hosts").await;
    let copy = crate::snapshots::copy_of(lab, &sandbox, json!({"network": "public"})).await;
    sh(&copy, "grep added /etc/hosts").await;
}

#[tokio::test]
async fn a_service_that_is_removed_from_outside_is_an_infrastructure_error() {
    let test = async |lab: &Lab| {
        let sandbox = lab.start_with(json!({"services": {"db": service("sleep 987", "true")}})).await;
        // The newest comes first.
        docker(&["rm", "--force", &lab.containers().await[0]]).await;
        until(async || sandbox.exec(shell("true")).await.is_err()).await;
        let lost = sandbox.exec(shell("true")).await;
        assert!(
            matches!(&lost, Err(SandboxError::Infrastructure(why)) if why.to_string().contains("`db`")),
            "{lost:?}"
        );
    };
    Lab::docker().test(test).await;
}

#[tokio::test]
async fn the_host_has_no_address_on_dockers_network() {
    let test = async |lab: &Lab| {
        let _sandbox = lab.start_with(json!({"services": {"idle": service("sleep 987", "true")}})).await;
        let network = lab.networks().await.remove(0);
        let format = "--format={{.Internal}} {{(index .IPAM.Config 0).Subnet}}";
        let described = docker(&["network", "inspect", format, &network]).await;
        let subnet: Ipv4Addr = described.strip_prefix("true ").unwrap().split('/').next().unwrap().parse().unwrap();
        let gateway = Ipv4Addr::from_bits(subnet.to_bits() + 1);
        assert!(TcpListener::bind((gateway, 0)).is_err(), "the host has no address on a closed network");
    };
    Lab::docker().test(test).await;
}

#[tokio::test]
async fn a_health_check_that_hangs_once_is_tried_again() {
    let test = async |lab: &Lab| {
        let sandbox = lab.start().await;
        let check = json!({"run": "if mkdir /tmp/first; then sleep 987; fi", "timeout": 20});
        sandbox.wait_until_healthy(None, Some(&serde_json::from_value(check).unwrap())).await.unwrap();
        until_quiet(&sandbox).await;
    };
    Lab::bubblewrap().test(test).await;
}
