//! The rules for a `sandbox` and its services.

use std::collections::HashSet;

use evalq_core::diagnostics::{excerpt, suggest};
use evalq_core::files::asset_name;
use evalq_core::plan::{
    BuildOptions, FileSource, Files, Healthcheck, SandboxKind, SandboxSpec, Service, Size, Volumes,
};
use evalq_core::policy::MAX_SERVICES;
use indexmap::IndexMap;

use super::{Checks, Part};
use crate::spec::collector::Key;

/// A smaller number probably lacks its unit.
const MIN_SIZE: Size = Size(1 << 20);

impl Checks<'_> {
    pub(super) fn sandbox(&mut self, key: &Key, sandbox: &SandboxSpec) {
        self.image(key, sandbox.image.as_ref(), sandbox.build.as_ref());
        self.build_options(key, sandbox.build.is_some(), &sandbox.build_options);
        self.volumes(key, &sandbox.volumes);
        if !sandbox.volumes.is_empty() && sandbox.kind() == SandboxKind::NoImage {
            self.collector.refuse_missing(key, &["image", "build"], "`volumes` need an `image` or a `build`");
        }
        self.files(key, &sandbox.files);
        sandbox.setup.iter().for_each(|setup| self.no_nul(&key.join("setup"), setup));
        self.env(key, &sandbox.env);
        self.process(key, sandbox.workdir.as_ref(), sandbox.user.as_ref(), sandbox.healthcheck.as_ref());
        self.size(&key.join("memory"), sandbox.memory);
        self.size(&key.join("disk"), sandbox.disk);
        if sandbox.build_timeout.is_some()
            && !sandbox.has_build()
            && !self.collector.is_suppressed(&key.join("build").0)
        {
            self.collector.refuse(&key.join("build_timeout"), "this key goes only with `build`");
        }
        if !sandbox.services.is_empty() && sandbox.kind() == SandboxKind::NoImage {
            let message = "`services` run in containers, so the sandbox needs an `image` or a `build` too";
            self.collector.refuse_missing(key, &["image", "build"], message);
        }
        if sandbox.services.len() > MAX_SERVICES {
            return self
                .collector
                .refuse(&key.join("services"), format!("at most {MAX_SERVICES} services are allowed"));
        }
        for (name, service) in &sandbox.services {
            self.service(name, service, &Part { key: key.clone(), value: sandbox });
        }
    }

    fn service(&mut self, name: &str, service: &Service, sandbox: &Part<'_, SandboxSpec>) {
        let key = sandbox.key.join("services").join(name);
        let is_word = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte));
        if !is_word || name.len() > 63 || !name.starts_with(char::is_alphanumeric) || name == "localhost" {
            self.collector.refuse(&key, "a service's name is a host name of its own, such as `db` or `web-1`");
        }
        if service.image.is_none() && service.build.is_none() {
            self.collector.refuse_missing(&key, &["image", "build"], "a service needs an `image` or a `build`");
        }
        self.image(&key, service.image.as_ref(), service.build.as_ref());
        self.build_options(&key, service.build.is_some(), &service.build_options);
        self.volumes(&key, &service.volumes);
        self.process(&key, service.workdir.as_ref(), service.user.as_ref(), service.healthcheck.as_ref());
        self.size(&key.join("memory"), service.memory);
        // No shell reads these, and servers use names such as `discovery.type`.
        for (name, value) in &service.env {
            let key = key.join("env").join(name);
            if name.is_empty() || name.contains(['=', '\0']) {
                self.collector.refuse(&key, "a variable's name cannot be empty or hold `=`");
            }
            self.no_nul(&key, value);
        }
        for (n, other) in service.depends_on.iter().enumerate() {
            self.service_name(&key.join("depends_on").join(n), Some(other), sandbox);
        }
        if waits_for_itself(name, &sandbox.value.services) {
            self.collector.refuse(&key.join("depends_on"), "through these, the service waits for itself");
        }
    }

    pub(super) fn service_name(&mut self, key: &Key, name: Option<&String>, sandbox: &Part<'_, SandboxSpec>) {
        let Some(name) = name.filter(|name| !sandbox.value.services.contains_key(*name)) else { return };
        let services = sandbox.key.join("services");
        if !self.collector.is_full() && !self.collector.is_suppressed(&services.join(name).0) {
            let hint = suggest(name, sandbox.value.services.keys().map(String::as_str));
            self.collector
                .refuse(key, format!("`{}` is not in `{}`{hint}", excerpt(name), excerpt(&services.0.join("."))));
        }
    }

    /// For whatever runs commands in `sandbox` as a user of its own.
    pub(super) fn user(&mut self, holder: &Key, user: Option<&String>, sandbox: &Part<'_, SandboxSpec>) {
        let name = |user: &str| match user.split(':').next() {
            Some("0") | None => "root".to_owned(),
            Some(name) => name.to_owned(),
        };
        let only = name(sandbox.value.user.as_deref().unwrap_or("root"));
        let is_in_doubt =
            ["image", "build", "user"].iter().any(|key| self.collector.is_suppressed(&sandbox.key.join(key).0));
        if sandbox.value.kind() == SandboxKind::NoImage && !is_in_doubt && user.is_some_and(|user| name(user) != only) {
            let message = format!(
                "a sandbox with no image has only the user `{}`; give it an `image`, or set `sandbox.user` instead",
                excerpt(&only)
            );
            self.collector.refuse(&holder.join("user"), message);
        }
    }

    fn image(&mut self, holder: &Key, image: Option<&String>, build: Option<&String>) {
        if image.is_some() && build.is_some() {
            self.collector.refuse(&holder.join("build"), "give `image` or `build`, not both");
        }
        self.command(&holder.join("image"), image);
        self.command(&holder.join("build"), build);
    }

    fn build_options(&mut self, holder: &Key, builds: bool, options: &BuildOptions) {
        let key = holder.join("build_options");
        if !builds && !options.is_empty() && !self.collector.is_suppressed(&holder.join("build").0) {
            self.collector.refuse(&key, "this key goes only with `build`");
        } else if options.dockerfile.is_some() && options.dockerfile_inline.is_some() {
            self.collector.refuse(&key, "give `dockerfile` or `dockerfile_inline`, not both");
        }
        let leaves = |path: &String| path.starts_with('/') || path.split('/').any(|step| step == "..");
        if options.dockerfile.as_ref().is_some_and(leaves) {
            self.collector.refuse(&key.join("dockerfile"), "this must be a path inside the `build` folder");
        }
    }

    fn volumes(&mut self, holder: &Key, volumes: &Volumes) {
        let mut places = HashSet::new();
        for (place, volume) in volumes {
            let (key, plain) = (holder.join("volumes").join(place), asset_name(place));
            self.sandbox_path(&key, place);
            let is_reserved = matches!(plain.split('/').nth(1), Some("" | "proc" | "sys"))
                || plain == "/dev"
                || plain.starts_with("/dev/.evalq");
            if !place.starts_with('/') || is_reserved || !places.insert(plain) {
                self.collector.refuse(&key, "a volume needs an absolute path of its own, such as `/data`");
            } else if volume.name.is_some() && volume.path.is_some() {
                self.collector.refuse(&key, "give `name` or `path`, not both");
            }
        }
    }

    fn process(&mut self, holder: &Key, workdir: Option<&String>, user: Option<&String>, health: Option<&Healthcheck>) {
        self.literal(&holder.join("workdir"), workdir);
        if workdir.is_some_and(|workdir| !workdir.starts_with('/') && workdir != ".") {
            self.collector.refuse(&holder.join("workdir"), "this must be an absolute path, such as `/workspace`");
        }
        self.literal(&holder.join("user"), user);
        self.command(&holder.join("healthcheck").join("run"), health.map(|health| &health.run));
    }

    fn size(&mut self, key: &Key, size: Option<Size>) {
        if let Some(Size(bytes)) = size.filter(|size| *size < MIN_SIZE) {
            self.collector.refuse(key, format!("{bytes} bytes is too little; add a unit, as in `512m` or `2G`"));
        }
    }

    pub(super) fn files(&mut self, holder: &Key, files: &Files) {
        for (name, file) in files {
            let key = holder.join("files").join(name);
            self.sandbox_path(&key, name);
            match file {
                FileSource::Path { path } => self.command(&key.join("path"), Some(path)),
                FileSource::Text(_) if name.ends_with('/') => self.collector.refuse(
                    &key,
                    "text needs the name of a file; to copy a file or folder from beside the eval, write `{path: NAME}`",
                ),
                FileSource::Text(_) => {}
            }
        }
    }

    pub(super) fn sandbox_path(&mut self, key: &Key, path: &String) {
        self.literal(key, Some(path));
        if path.split('/').any(|step| step == "..") {
            self.collector.refuse(key, "write this path without `..`");
        } else if path.split('/').next() == Some("~") {
            self.collector.refuse(key, "`~` is not expanded here; write the whole path, such as `/root/.bashrc`");
        }
    }
}

fn waits_for_itself(name: &str, services: &IndexMap<String, Service>) -> bool {
    let (mut pending, mut reached) = (vec![name], HashSet::new());
    while let Some(next) = pending.pop() {
        let needed = services.get(next).into_iter().flat_map(|service| &service.depends_on);
        pending.extend(needed.map(String::as_str).filter(|other| reached.insert(*other)));
    }
    reached.contains(name)
}
