//! What every HTTP client of one server is set up with.

use reqwest::{Client, ClientBuilder, Url};

/// It follows no redirect, which would carry a prompt or a token to another host.
pub fn client_for(server: &Url) -> ClientBuilder {
    evalq_core::tls::install_tls_provider();
    let mut client = Client::builder().redirect(reqwest::redirect::Policy::none());
    if server.scheme() == "http" {
        // Loading the system's certificates takes longer than the rest of start-up.
        client = client.tls_certs_only([]);
    }
    // HTTP_PROXY could not reach these, and would be shown the token.
    if matches!(server.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")) { client.no_proxy() } else { client }
}
