//! Times the built binary as a user would run it, against a stand-in model, and prints Markdown tables.
//!
//! `cargo bench --bench speed -- PART…` runs the parts named, or all that need no other harness. A cluster needs the
//! services of `scripts/services`.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "as in the tests")]
#![allow(clippy::print_stdout, clippy::print_stderr, reason = "it prints its figures")]

#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../../tests/e2e/support/mod.rs"]
mod support;

mod agents;
mod data;
mod features;
mod fleet;
mod follow;
mod harbor;
mod large;
mod load;
mod measure;
mod named_agents;
mod network;
mod pages;
mod peers;
mod proxy;
mod research;
mod storage;
mod throttle;

fn main() {
    let parts: [(&str, fn()); _] = [
        ("datasets", features::datasets),
        ("runs", features::runs),
        ("large", large::large),
        ("agents", agents::agents),
        ("proxy", proxy::proxy),
        ("python", features::python),
        ("named-agents", named_agents::named_agents),
        ("network", network::network),
        ("storage", storage::storage),
        ("telemetry", features::telemetry),
        ("throttle", throttle::throttle),
        ("follow", follow::follow),
        ("research", research::research),
        ("scaling", fleet::scaling),
        ("load", load::load),
        ("million", fleet::million),
        ("peers", peers::peers),
        ("hosted", peers::hosted),
        ("harbor", harbor::harbor),
    ];
    // The stand-in model holds thousands of connections.
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let files = rustix::process::Rlimit { current: files.maximum, ..files };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, files).unwrap();

    let named: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let known = parts.map(|(name, _)| name);
    assert!(named.iter().all(|name| known.contains(&name.as_str())), "the parts are: {}", known.join(", "));
    for (name, part) in parts {
        if named.iter().any(|named| named == name)
            || (named.is_empty() && !["peers", "hosted", "harbor"].contains(&name))
        {
            println!("\n## {name}\n");
            part();
        }
    }
}
