//! The network's filter. Every server here is the test's own, on the loopback or on a Docker network that it made.

use std::net::{IpAddr, Ipv4Addr};

use evalq_core::plan::{Network, Phase};
use evalq_core::policy::Policy;
use evalq_sandbox::{Command, Sandbox, SandboxError};
use serde_json::{Value, from_value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpSocket, UdpSocket};
use tokio_util::task::AbortOnDropHandle;

use crate::lab::{Lab, docker, sh, shell, succeeded, test_image, until_exists};

crate::on_every_backend!(
    an_allowlist_lets_through_only_its_names_and_ports,
    a_server_cannot_be_asked_for_a_name_that_is_not_allowed,
    private_addresses_are_closed_until_the_policy_opens_them,
    much_data_passes_both_ways_beside_a_connection_that_nobody_reads,
    connections_beyond_the_limit_wait_for_a_place,
    a_servers_reset_is_an_error_and_no_end_of_file,
    each_phase_has_its_own_network,
    refusals_are_kept_once_and_up_to_a_limit,
    nothing_inside_may_change_the_network,
);

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const HELPERS: &str = "
import errno, os, socket, ssl, threading, time
W = 'worker.evalq.internal'
def attempt(work):
    try: return work()
    except socket.gaierror: return 'unknown'
    except OSError as error: return errno.errorcode.get(error.errno, repr(error))
def connect(host, port): return socket.create_connection((host, port), 120)
def echo(link, data=b'\\0'):
    link.sendall(data)
    return 'echoed' if link.makefile('rb').read(len(data)) == data else 'cut'
def tcp(host, port): return attempt(lambda: connect(host, port).close() or 'open')
def udp(host, port):
    link = socket.socket(type=socket.SOCK_DGRAM)
    link.settimeout(120)
    return attempt(lambda: (link.connect((host, port)), link.send(b'echoed'), link.recv(9).decode())[2])
";

fn python(code: &str) -> String {
    format!("python3 - <<'EOF'\n{HELPERS}{code}\nEOF")
}

async fn run(sandbox: &Sandbox, code: &str) -> String {
    sh(sandbox, &python(code)).await.trim().into()
}

fn refused(sandbox: &Sandbox) -> Vec<(String, Option<u16>)> {
    let refusals = sandbox.refusals().unwrap().take();
    refusals.into_iter().map(|refusal| (refusal.host.replace("worker.evalq.internal", "W"), refusal.port)).collect()
}

/// Runs `test` on the same backend, under a policy that opens an address.
async fn opening(lab: &Lab, address: IpAddr, test: impl AsyncFnOnce(&Lab)) {
    let policy = from_value::<Policy>(json!({"private_addresses": [address], "registries": []})).unwrap();
    lab.with_policy(policy.for_embedded()).test(test).await;
}

fn allow(destinations: &[&str]) -> Value {
    json!({"allow": destinations})
}

/// Sends back what it gets, until the end of file.
async fn echo_server(address: IpAddr) -> (u16, AbortOnDropHandle<()>) {
    let listener = TcpListener::bind((address, 0)).await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let serve = async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            tokio::spawn(async move {
                let (mut reader, mut writer) = stream.split();
                tokio::io::copy(&mut reader, &mut writer).await
            });
        }
    };
    (port, AbortOnDropHandle::new(tokio::spawn(serve)))
}

/// Gives the host an address of its own on a new Docker network, where nothing else listens.
async fn with_host_address(test: impl AsyncFnOnce(IpAddr)) {
    let name = format!("evalq-test-{:x}", rand::random::<u64>());
    docker(&["network", "create", "--internal", &name]).await;
    let _removal = scopeguard::guard(&name, |name| {
        drop(std::process::Command::new("docker").args(["network", "rm", name]).output());
    });
    let subnet = docker(&["network", "inspect", "--format={{(index .IPAM.Config 0).Subnet}}", &name]).await;
    test(subnet.parse::<ipnet::IpNet>().unwrap().hosts().next().unwrap()).await;
}

async fn an_allowlist_lets_through_only_its_names_and_ports(lab: &Lab) {
    let ((port, _first), (other, _second)) = (echo_server(LOOPBACK).await, echo_server(LOOPBACK).await);
    let test = async |lab: &Lab| {
        let network = allow(&[&format!("one.worker.evalq.internal:{port}"), "*.any.worker.evalq.internal"]);
        let sandbox = lab.start_with(json!({"network": network})).await;
        let allowed = format!("print(echo(connect('ONE.' + W, {port})), echo(connect('a.b.any.' + W, {other})))");
        assert_eq!(run(&sandbox, &allowed).await, "echoed echoed");
        assert_eq!(refused(&sandbox), []);

        let others = format!("print(tcp('one.' + W, {other}), tcp('any.' + W, {port}), udp('a.any.' + W, {port}))");
        assert_eq!(run(&sandbox, &others).await, "ECONNREFUSED unknown ECONNREFUSED");
        let expected = [("one.W", Some(other)), ("any.W", None), ("a.any.W", Some(port))];
        assert_eq!(refused(&sandbox), expected.map(|(host, port)| (host.into(), port)));
        assert_eq!(run(&sandbox, &format!("print(tcp('localhost', {port}))")).await, "ECONNREFUSED");
    };
    opening(lab, LOOPBACK, test).await;
}

async fn a_server_cannot_be_asked_for_a_name_that_is_not_allowed(lab: &Lab) {
    let (port, _server) = echo_server(LOOPBACK).await;
    let test = async |lab: &Lab| {
        let sandbox = lab.start_with(json!({"network": allow(&["worker.evalq.internal"])})).await;
        let code = format!(
            "
def hello(name):
    out = ssl.MemoryBIO()
    try: ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), out, server_hostname=name).do_handshake()
    except ssl.SSLWantReadError: return out.read()
def get(name): return f'GET / HTTP/1.1\\r\\nHost: {{name}}:{port}\\r\\n\\r\\n'.encode()
def in_two_parts(data):
    link = connect(W, {port})
    return echo(link, data[:9]) and echo(link, data[9:])
print(*[attempt(lambda: in_two_parts(say(name))) for name in [W, 'other.test'] for say in [hello, get]])"
        );
        assert_eq!(run(&sandbox, &code).await, "echoed echoed ECONNRESET ECONNRESET");
        assert!(sandbox.refusals().unwrap().take()[0].why.contains("other.test"));
    };
    opening(lab, LOOPBACK, test).await;
}

async fn private_addresses_are_closed_until_the_policy_opens_them(lab: &Lab) {
    let test = async |host: IpAddr| {
        let ((port, _server), (local_port, _local)) = (echo_server(host).await, echo_server(LOOPBACK).await);
        let socket = UdpSocket::bind((host, 0)).await.unwrap();
        let udp_port = socket.local_addr().unwrap().port();
        let _udp_server = AbortOnDropHandle::new(tokio::spawn(async move {
            let mut buffer = [0; 9];
            while let Ok((length, from)) = socket.recv_from(&mut buffer).await {
                socket.send_to(&buffer[..length], from).await.unwrap();
            }
        }));
        let probe = format!("print(tcp('{host}', {port}), udp('{host}', {udp_port}), tcp(W, {local_port}))");
        let listed = allow(&[&host.to_string(), "worker.evalq.internal"]);

        for network in [json!("public"), listed.clone()] {
            let sandbox = lab.start_with(json!({"network": network})).await;
            assert_eq!(run(&sandbox, &probe).await, "ECONNREFUSED ECONNREFUSED ECONNREFUSED");
            let refusals = sandbox.refusals().unwrap().take();
            assert_eq!(refusals.iter().filter(|refusal| refusal.why.contains("private_addresses")).count(), 3);
        }
        let test = async |lab: &Lab| {
            let (open, closed) = ("open echoed ECONNREFUSED", "ECONNREFUSED ECONNREFUSED unknown");
            for (network, expected) in [(json!("public"), open), (listed, open), (allow(&[]), closed)] {
                assert_eq!(run(&lab.start_with(json!({"network": network})).await, &probe).await, expected);
            }
        };
        opening(lab, host, test).await;
    };
    with_host_address(test).await;
}

async fn much_data_passes_both_ways_beside_a_connection_that_nobody_reads(lab: &Lab) {
    let (port, _server) = echo_server(LOOPBACK).await;
    let test = async |lab: &Lab| {
        let sandbox = lab.start_with(json!({"network": "public"})).await;
        let code = format!(
            "
stalled, data, results = connect(W, {port}), os.urandom(5_000_001), []
stalled.settimeout(0.5)
attempt(lambda: stalled.sendall(bytes(100_000_000)))
def there_and_back():
    link = connect(W, {port})
    threading.Thread(target=lambda: (link.sendall(data), link.shutdown(socket.SHUT_WR))).start()
    results.append(link.makefile('rb').read() == data)
threads = [threading.Thread(target=there_and_back) for _ in range(8)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
print(sum(results))"
        );
        assert_eq!(run(&sandbox, &code).await, "8");
    };
    opening(lab, LOOPBACK, test).await;
}

async fn connections_beyond_the_limit_wait_for_a_place(lab: &Lab) {
    let (port, _server) = echo_server(LOOPBACK).await;
    let test = async |lab: &Lab| {
        let sandbox = lab.start_with(json!({"network": "public"})).await;
        let code = format!(
            "
import select, struct
to = socket.gethostbyname(W), {port}
links, further = [connect(*to) for _ in range(256)], socket.socket()
further.setblocking(False), further.connect_ex(to)
waited = not select.select([], [further], [], 0.3)[1]
for link in links[::2]: link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack('ii', 1, 0))
for link in links: link.close()
further.settimeout(120)
links = [connect(*to) for _ in range(255)]
print(waited, {{echo(link) for link in [further, *links]}})"
        );
        assert_eq!(run(&sandbox, &code).await, "True {'echoed'}");
    };
    opening(lab, LOOPBACK, test).await;
}

async fn a_servers_reset_is_an_error_and_no_end_of_file(lab: &Lab) {
    let listener = TcpListener::bind((LOOPBACK, 0)).await.unwrap();
    let port = listener.local_addr().unwrap().port();
    // A listener that was closed would not do: another test's new process may still hold it, or take its port.
    let not_listening = TcpSocket::new_v4().unwrap();
    not_listening.bind((LOOPBACK, 0).into()).unwrap();
    let closed_port = not_listening.local_addr().unwrap().port();
    let test = async |lab: &Lab| {
        let sandbox = lab.start_with(json!({"network": "public"})).await;
        let serve = async move {
            let (mut stream, _) = listener.accept().await.unwrap();
            stream.write_all(b"first").await.unwrap();
            // Closing with unread data resets.
            stream.peek(&mut [0]).await.unwrap();
        };
        let code = format!(
            "
link = connect(W, {port})
print(link.recv(9).decode(), link.send(b'x'), attempt(lambda: link.recv(9)), tcp(W, {closed_port}))"
        );
        assert_eq!(tokio::join!(run(&sandbox, &code), serve).0, "first 1 ECONNRESET ECONNREFUSED");
        assert_eq!(refused(&sandbox), [], "the filter refused nothing");
    };
    opening(lab, LOOPBACK, test).await;
}

async fn each_phase_has_its_own_network(lab: &Lab) {
    let (port, _server) = echo_server(LOOPBACK).await;
    let test = async |lab: &Lab| {
        let spec = json!({"setup_network": "public", "scoring_network": allow(&["a.worker.evalq.internal"])});
        let sandbox = lab.start_with(spec).await;
        let hold = format!("link = connect(W, {port}); open('held', 'w'); print(attempt(lambda: link.recv(1)))");
        let narrow = async {
            until_exists(&sandbox, "held").await;
            sandbox.enter(Phase::Agent);
        };
        assert_eq!(tokio::join!(run(&sandbox, &hold), narrow).0, "ECONNRESET");

        let probe = format!("print(tcp('a.' + W, {port}), tcp('b.' + W, {port}))");
        assert_eq!(run(&sandbox, &probe).await, "unknown unknown");
        sandbox.enter(Phase::Scoring);
        assert_eq!(run(&sandbox, &probe).await, "open unknown");
        sandbox.set_network(&Network::Public).unwrap();
        assert_eq!(run(&sandbox, &probe).await, "open open");
        assert!(matches!(lab.start().await.set_network(&Network::Public), Err(SandboxError::Refused(_))));
    };
    opening(lab, LOOPBACK, test).await;
}

async fn refusals_are_kept_once_and_up_to_a_limit(lab: &Lab) {
    let sandbox = lab.start_with(json!({"network": allow(&[])})).await;
    run(&sandbox, "for n in range(300): attempt(lambda: socket.getaddrinfo(f'n{n // 2}.' + W, 80))").await;
    assert_eq!(refused(&sandbox), Vec::from_iter((0..100).map(|n| (format!("n{n}.W"), None))));
}

async fn nothing_inside_may_change_the_network(lab: &Lab) {
    let sandbox = lab.start_with(json!({"network": "public"})).await;
    // NET_ADMIN, NET_RAW and SYS_ADMIN, in each set of each thread.
    let sets = "sed -n 's/^Cap.*\\s//p' /proc/{1/task/*,self}/status";
    assert_eq!(
        sh(&sandbox, &format!("for set in $({sets}); do echo $((0x$set & 0x203000)); done | sort -u")).await,
        "0\n"
    );
    // A pod keeps the interface that the cluster gave it, which is down.
    let interfaces = if lab.is_kubernetes() { "eth0 eth1 evalq lo" } else { "eth0 evalq lo" };
    assert_eq!(run(&sandbox, "print(*sorted(name for _, name in socket.if_nameindex()))").await, interfaces);
}

mod with_services {
    use super::services_share_the_filter_and_their_bridge_does_not_lead_to_the_host;

    crate::with_an_image!(services_share_the_filter_and_their_bridge_does_not_lead_to_the_host);
}

async fn services_share_the_filter_and_their_bridge_does_not_lead_to_the_host(lab: &Lab) {
    let test = async |host: IpAddr| {
        let ((port, _server), socket) = (echo_server(LOOPBACK).await, UdpSocket::bind((host, 0)).await.unwrap());
        let udp_port = socket.local_addr().unwrap().port();
        let test = async |lab: &Lab| {
            let check = json!({"run": "echo > /dev/tcp/localhost/8000"});
            let web = json!({"image": test_image(), "command": ["python3", "-m", "http.server"], "healthcheck": check});
            let spec = json!({"network": allow(&["worker.evalq.internal"]), "services": {"web": web}});
            let sandbox = lab.start_with(spec).await;
            let probe = format!("print(tcp('web', 8000), tcp(W, {port}), tcp('other.' + W, {port}))");
            assert_eq!(run(&sandbox, &probe).await, "open open unknown");
            let in_service = Command { service: Some("web".into()), ..shell(&python(&probe)) };
            assert_eq!(succeeded(sandbox.exec(in_service).await.unwrap()), "open open unknown\n");
            assert_eq!(refused(&sandbox), [("other.W".into(), None)]);

            // Without a route, the kernel would ask on the bridge who has the host's address, and the host would answer.
            let bound = format!(
                "
link = socket.socket(type=socket.SOCK_DGRAM)
link.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b'eth0')
for flags in [0, socket.MSG_DONTROUTE]: attempt(lambda: link.sendto(b'x', flags, ('{host}', {udp_port})))
print(attempt(lambda: link.connect(('{host}', {udp_port}))))"
            );
            assert_eq!(run(&sandbox, &bound).await, "ENETUNREACH");
            assert!(socket.try_recv(&mut [0]).is_err());
        };
        opening(lab, LOOPBACK, test).await;
    };
    with_host_address(test).await;
}
