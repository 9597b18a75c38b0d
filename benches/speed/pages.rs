//! Times the web pages of a coordinator, or those of `evalq view`.

use reqwest::header::{COOKIE, SET_COOKIE};

use crate::measure::{Measured, fetch};
use crate::support::cluster::TOKEN;
use crate::support::{Cluster, Lab, Process, http, until_some};

pub struct Pages {
    home: String,
    cookie: Option<String>,
    _viewer: Option<Process>,
}

impl Pages {
    pub fn of(lab: &Lab, cluster: Option<&Cluster>) -> Self {
        if let Some(cluster) = cluster {
            return Self { home: cluster.coordinator.url(), cookie: None, _viewer: None };
        }
        let viewer = Process::spawn(&mut lab.command(&["view"]), &lab.path("view"));
        let printed = || Some(std::fs::read_to_string(lab.path("view.out")).ok()?.strip_suffix('\n')?.to_owned());
        let link = until_some("the viewer prints its link", printed);
        evalq_core::tls::install_tls_provider();
        let client = reqwest::blocking::Client::builder()
            .no_proxy()
            .tls_certs_only([])
            .redirect(reqwest::redirect::Policy::none());
        let answer = client.build().unwrap().get(&link).send().unwrap();
        let cookie = answer.headers()[SET_COOKIE].to_str().unwrap().split(';').next().map(String::from);
        Self { home: link.split("/?").next().unwrap().into(), cookie, _viewer: Some(viewer) }
    }

    pub fn get(&self, page: &str) -> Measured {
        let request = http().get(format!("{}/{page}", self.home));
        fetch(match &self.cookie {
            Some(cookie) => request.header(COOKIE, cookie),
            None => request.bearer_auth(TOKEN),
        })
    }
}
