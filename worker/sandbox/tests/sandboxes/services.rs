//! Services, and the networks that sandboxes get.

use std::net::{Ipv4Addr, TcpListener};

use evalq_sandbox::{Command, Content, SandboxError};
use futures::future::join_all;
use serde_json::{Value, json};

use crate::lab::{Lab, docker, sh, shell, succeeded, test_image, until_quiet};

fn service(command: &str, healthcheck: &str) -> Value {
    json!({"image": test_image(), "command": ["bash", "-c", command], "healthcheck": {"run": healthcheck}})
}

crate::with_an_image!(
    services_start_in_order_and_are_reached_by_name,
    a_service_that_fails_says_why,
    a_lone_container_needs_no_docker_network_and_keeps_its_hosts_file,
);

async fn services_start_in_order_and_are_reached_by_name(lab: &Lab) {
    let mut client = service("echo > /dev/tcp/web/8000 && touch /tmp/ok && sleep 987", "test -e /tmp/ok");
    client["depends_on"] = json!(["web"]);
    let web = service("cd /srv; exec python3 -m http.server", "echo > /dev/tcp/localhost/8000");
    let sandbox = lab.start_with(json!({"services": {"client": client, "web": web}})).await;
    assert!(sandbox.warnings().iter().all(|warning| !warning.contains("DNS")));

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

    let mut slow = service("sleep 987", "false");
    slow["healthcheck"]["timeout"] = json!(0.3);
    let unhealthy = lab.try_start(json!({"services": {"db": slow}})).await.err();
    assert!(
        matches!(&unhealthy, Some(SandboxError::Infrastructure(why)) if why.to_string().contains("healthy")),
        "{unhealthy:?}"
    );
}

async fn a_lone_container_needs_no_docker_network_and_keeps_its_hosts_file(lab: &Lab) {
    let sandbox = lab.start_with(json!({"network": "public"})).await;
    assert_eq!(lab.networks().await, [""; 0]);
    sh(&sandbox, "echo '127.0.0.9 added' >> /etc/hosts").await;
    let copy = crate::snapshots::copy_of(lab, &sandbox, json!({"network": "public"})).await;
    sh(&copy, "grep added /etc/hosts").await;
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
async fn forty_networks_at_once_leave_dockers_address_pools_alone() {
    let test = async |lab: &Lab| {
        let spec = json!({"services": {"idle": service("sleep 987", "true")}});
        let sandboxes = join_all((0..40).map(|_| lab.start_with(spec.clone()))).await;
        let addresses = join_all(sandboxes.iter().map(|sandbox| sh(sandbox, "hostname -i"))).await;
        assert_eq!(addresses.iter().collect::<std::collections::HashSet<_>>().len(), 40);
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
