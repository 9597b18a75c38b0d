//! The operator's `[policy]`: what an eval may ask of a worker's sandboxes.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use serde::{Deserialize, Deserializer};

use crate::plan::{Network, Package, SandboxSpec, Size};

const ANY: &str = "*";
const DEFAULT_REGISTRY: &str = "docker.io";
/// A sandbox's private network has room for this many beside the main container.
pub const MAX_SERVICES: usize = 24;

/// On a cluster, whose submitters are not the operator, an unset key allows nothing. An unset ceiling is no ceiling.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    /// Where images may be pulled from, or `*`. An image that is on the worker already needs no pull.
    pub registries: Option<Vec<String>>,
    pub builds: Option<bool>,
    /// Lets setuid programs work in Harbor tasks.
    pub setuid: Option<bool>,
    /// The modes that are allowed beside `none`.
    pub networks: Option<Vec<NetworkMode>>,
    /// The private addresses that a sandbox with a network may reach, such as a package mirror's.
    #[serde(deserialize_with = "networks")]
    pub private_addresses: Vec<Ipv4Net>,
    /// The worker's variables that an eval's `pass_env` may name, or `*`.
    pub pass_env: Option<Vec<String>>,
    /// Makes `network: public` with no image the host's own network, with no filter.
    pub share_host_network: bool,
    /// The PyPI packages that named agents may install, or `*`. Unset, it allows what the built-in recipes pin.
    pub agents: Option<Vec<String>>,
    /// Where Inspect tasks may run, beside in an image.
    pub python: Option<PythonPlace>,
    pub max_cpus: Option<f64>,
    pub max_memory: Option<Size>,
    pub max_disk: Option<Size>,
    pub max_processes: Option<u32>,
    /// The start of the /16 that sandboxes' private networks are cut from.
    pub address_pool: Option<Ipv4Addr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PythonPlace {
    /// On the worker itself, as its user.
    Host,
    /// Nowhere else.
    Image,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NetworkMode {
    None,
    Allowlist,
    /// Allowlists too, since they reach less.
    Public,
}

impl Policy {
    /// The user is the operator, so what is unset is allowed. A variable still needs the user's `--pass-env`.
    pub fn for_embedded(mut self) -> Self {
        self.registries.get_or_insert(vec![ANY.into()]);
        self.builds.get_or_insert(true);
        self.setuid.get_or_insert(true);
        self.networks.get_or_insert(vec![NetworkMode::Public]);
        self.pass_env.get_or_insert(vec![ANY.into()]);
        self.agents.get_or_insert(vec![ANY.into()]);
        self.python.get_or_insert(PythonPlace::Host);
        self
    }

    /// Every reason not to start this sandbox that can be known without looking at a worker.
    pub fn refusals(&self, spec: &SandboxSpec) -> Vec<String> {
        let mut refusals = Vec::new();
        let main = (&spec.image, &spec.build, spec.cpus, spec.memory);
        let services = spec.services.values().map(|it| (&it.image, &it.build, it.cpus, it.memory));
        for (image, build, cpus, memory) in services.chain([main]) {
            refusals.extend(image.as_deref().and_then(|image| self.registry_refusal(image)));
            refusals.extend(build.as_ref().and_then(|_| self.may_build().err()));
            refusals.extend(over("cpus", cpus, self.max_cpus, |cpus| cpus.to_string()));
            refusals.extend(over("memory", memory, self.max_memory, mebibytes));
        }
        refusals.extend(over("disk", spec.disk, self.max_disk, mebibytes));
        refusals.extend(over("processes", spec.processes, self.max_processes, |count| count.to_string()));
        refusals.extend(spec.networks().into_iter().find_map(|network| self.may_use(network).err()));
        refusals.extend(spec.pass_env.iter().filter_map(|name| self.may_pass(name).err()));
        if spec.services.len() > MAX_SERVICES {
            refusals.push(format!("a sandbox may have at most {MAX_SERVICES} services"));
        }
        refusals.dedup();
        refusals
    }

    pub fn may_host_python(&self) -> Result<(), &'static str> {
        let refusal = "the policy does not allow an Inspect task outside a sandbox; name an image with --python-image, \
                       or the operator can set `python = \"host\"` under [policy]";
        if self.python == Some(PythonPlace::Host) { Ok(()) } else { Err(refusal) }
    }

    pub fn may_build(&self) -> Result<(), String> {
        let refusal = "the policy does not allow `build`; the operator can set `builds = true` under [policy]";
        if self.builds == Some(true) { Ok(()) } else { Err(refusal.into()) }
    }

    pub fn allows_setuid(&self) -> bool {
        self.setuid == Some(true)
    }

    pub fn may_pull(&self, image: &str) -> Result<(), String> {
        let registry = registry_of(image);
        if self.registries.iter().flatten().any(|it| it == ANY || it.eq_ignore_ascii_case(registry)) {
            return Ok(());
        }
        Err(format!(
            "the policy does not allow pulling {image}; the operator can add \"{registry}\" to `registries` under [policy]"
        ))
    }

    pub fn may_use(&self, network: &Network) -> Result<(), String> {
        let lists = |mode| self.networks.iter().flatten().any(|&listed| listed == mode);
        let (asked, mode) = match network {
            Network::Public if !lists(NetworkMode::Public) => ("`network: public`", "public"),
            Network::Allow(_) if !lists(NetworkMode::Public) && !lists(NetworkMode::Allowlist) => {
                ("a network with an allowlist", "allowlist")
            }
            _ => return Ok(()),
        };
        Err(format!("the policy does not allow {asked}; the operator can set `networks = [\"{mode}\"]` under [policy]"))
    }

    /// An entry is a package's name, or `NAME==VERSION`.
    pub fn may_install(&self, package: &Package, is_built_in: impl FnOnce() -> bool) -> Result<(), String> {
        let names = [ANY, &package.name, &package.to_string()];
        let lists =
            |entries: &Vec<String>| entries.iter().any(|it| names.iter().any(|name| it.eq_ignore_ascii_case(name)));
        if self.agents.as_ref().map_or_else(is_built_in, lists) {
            return Ok(());
        }
        let name = &package.name;
        Err(format!(
            "the policy does not allow installing {package}; the operator can add \"{name}\" to `agents` under [policy]"
        ))
    }

    pub fn may_pass(&self, variable: &str) -> Result<(), String> {
        if self.pass_env.iter().flatten().any(|it| it == ANY || it == variable) {
            return Ok(());
        }
        Err(format!(
            "the policy does not offer the variable {variable}; \
             the operator can set it on the workers, and add it to `pass_env` under [policy]"
        ))
    }

    /// With a list of registries, an image that names another is refused even if a worker has it.
    fn registry_refusal(&self, image: &str) -> Option<String> {
        let has_list = self.registries.as_ref().is_some_and(|registries| !registries.is_empty());
        let is_template = image.contains('{');
        (has_list && !is_template && named_registry(image).is_some()).then(|| self.may_pull(image).err())?
    }
}

/// Each is an address, or a range such as `10.1.0.0/16`.
fn networks<'de, D: Deserializer<'de>>(list: D) -> Result<Vec<Ipv4Net>, D::Error> {
    let parse = |text: &String| {
        let network = text.parse().or_else(|_| text.parse::<Ipv4Addr>().map(Ipv4Net::from));
        network.map_err(|_| serde::de::Error::custom(format!("`{text}` is not an IPv4 address or range")))
    };
    Vec::<String>::deserialize(list)?.iter().map(parse).collect()
}

pub fn registry_of(image: &str) -> &str {
    named_registry(image).unwrap_or(DEFAULT_REGISTRY)
}

/// By Docker's rule: the first part is a host if it has a dot, a port or a capital, or is `localhost`.
fn named_registry(image: &str) -> Option<&str> {
    let (first, _) = image.split_once('/')?;
    (first == "localhost" || first.contains(|c: char| c == '.' || c == ':' || c.is_ascii_uppercase())).then_some(first)
}

fn over<T: PartialOrd>(key: &str, asked: Option<T>, most: Option<T>, show: impl Fn(T) -> String) -> Option<String> {
    let (asked, most) = asked.zip(most).filter(|(asked, most)| asked > most)?;
    Some(format!("`{key}` is {}, and the policy's `max_{key}` is {}", show(asked), show(most)))
}

fn mebibytes(size: Size) -> String {
    format!("{} MiB", size.0.div_ceil(1 << 20))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn refusals(policy: &Policy, spec: Value) -> Vec<String> {
        policy.refusals(&from_value(spec).unwrap())
    }

    #[test]
    fn a_cluster_refuses_by_default_what_an_embedded_run_allows() {
        let spec = json!({"image": "quay.io/a/b", "network": "public", "pass_env": ["KEY"], "services": {"db": {"build": "db"}}});
        let (cluster, embedded) = (Policy::default(), Policy::default().for_embedded());
        assert_eq!(refusals(&cluster, spec.clone()).len(), 3);
        assert!(cluster.may_pull("debian").is_err());
        assert_eq!(refusals(&embedded, spec), [""; 0]);
        assert!(embedded.may_pull("debian").is_ok());
    }

    #[test]
    fn what_the_operator_set_holds_when_embedded() {
        let policy = from_value::<Policy>(json!({"builds": false, "networks": []})).unwrap().for_embedded();
        assert_eq!(refusals(&policy, json!({"build": "app", "network": "public"})).len(), 2);
    }

    #[test]
    fn a_registry_is_matched_whole() {
        let policy: Policy = from_value(json!({"registries": ["docker.io", "ghcr.io"]})).unwrap();
        for image in ["debian:12", "team/app", "ghcr.io/team/app@sha256:00"] {
            assert!(policy.may_pull(image).is_ok(), "{image}");
        }
        for image in ["ghcr.io.example/app", "ghcr.io:5000/app", "localhost/app", "Host/app"] {
            assert_eq!(refusals(&policy, json!({"image": image})).len(), 1, "{image}");
        }
        assert_eq!(refusals(&policy, json!({"image": "{{ row.host }}/app"})), [""; 0]);
    }

    #[test]
    fn ceilings_cover_services_too() {
        let ceilings = json!({"max_cpus": 2, "max_memory": 1 << 30, "max_disk": 1 << 30, "max_processes": 10});
        let policy: Policy = from_value(ceilings).unwrap();
        let spec = json!({"image": "a", "cpus": 2, "processes": 11, "services": {"db": {"image": "b", "cpus": 2.5}}});
        assert_eq!(
            refusals(&policy, spec),
            [
                "`cpus` is 2.5, and the policy's `max_cpus` is 2",
                "`processes` is 11, and the policy's `max_processes` is 10"
            ]
        );
    }

    #[test]
    fn the_network_of_every_phase_needs_permission() {
        let allowed = |networks: Value| {
            let policy: Policy = from_value(json!({"networks": networks})).unwrap();
            let specs = [
                json!({"network": {"allow": ["pypi.org"]}}),
                json!({"setup_network": "public"}),
                json!({"scoring_network": "public"}),
            ];
            specs.map(|spec| refusals(&policy, spec).is_empty())
        };
        assert_eq!(allowed(json!([])), [false; 3]);
        assert_eq!(allowed(json!(["allowlist"])), [true, false, false]);
        assert_eq!(allowed(json!(["public"])), [true; 3]);
    }
}
