//! The login that `docker pull` would use for a registry: from a credential helper, or from Docker's `config.json`.
//! It goes to the daemon or the registry with the pull, and nowhere else. No error quotes what holds it.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bollard::auth::DockerCredentials;
use serde_json::Value;
use tokio::io::AsyncWriteExt;

/// Docker files its own hub's login under this.
const HUB: &str = "https://index.docker.io/v1/";
const HELPER_TIMEOUT: Duration = Duration::from_secs(60);
/// A helper's user name when its secret is an identity token.
const TOKEN_USER: &str = "<token>";

/// A public image needs no login, so a broken helper matters only if the pull fails. Gives words for that error too.
pub async fn find_login(registry: &str) -> (Option<DockerCredentials>, String) {
    find(registry).await.map_or_else(|why| (None, format!(" (with no login, since {why})")), |it| (it, String::new()))
}

async fn find(registry: &str) -> Result<Option<DockerCredentials>, String> {
    let folder = std::env::var_os("DOCKER_CONFIG").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let Some(file) = folder.or_else(|| Some(std::env::home_dir()?.join(".docker"))).map(|it| it.join("config.json"))
    else {
        return Ok(None);
    };
    let unreadable = |why: &dyn std::fmt::Display| format!("{} cannot be read: {why}", file.display());
    let config: Value = match tokio::fs::read(&file).await {
        Ok(bytes) => serde_json::from_slice(&bytes).map_err(|error| unreadable(&error))?,
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) => return Err(unreadable(&error)),
    };
    let server = if host(registry) == host(HUB) { HUB } else { registry };
    let helper = entry(&config["credHelpers"], server).unwrap_or(&config["credsStore"]);
    let found = match helper.as_str().filter(|name| !name.is_empty()) {
        Some(name) => ask_helper(name, server).await.map_err(|why| format!("docker-credential-{name} {why}"))?,
        None => entry(&config["auths"], server).and_then(stored),
    };
    Ok(found.map(|found| DockerCredentials { serveraddress: Some(server.into()), ..found }))
}

fn entry<'a>(map: &'a Value, server: &str) -> Option<&'a Value> {
    map.get(server).or_else(|| Some(map.as_object()?.iter().find(|(key, _)| host(key) == host(server))?.1))
}

/// Keys may be URLs, and the hub has three names.
fn host(address: &str) -> &str {
    match address.split_once("://").map_or(address, |(_, rest)| rest).split('/').next().unwrap_or_default() {
        "index.docker.io" | "registry-1.docker.io" => "docker.io",
        host => host,
    }
}

fn stored(entry: &Value) -> Option<DockerCredentials> {
    let pair = text(entry, "auth").and_then(|auth| String::from_utf8(BASE64_STANDARD.decode(auth).ok()?).ok());
    let (username, password) = match pair.as_deref().and_then(|pair| pair.split_once(':')) {
        Some((name, password)) => (Some(name.into()), Some(password.into())),
        None => (text(entry, "username"), text(entry, "password")),
    };
    let (identitytoken, registrytoken) = (text(entry, "identitytoken"), text(entry, "registrytoken"));
    let has_secret = password.is_some() || identitytoken.is_some() || registrytoken.is_some();
    has_secret.then(|| DockerCredentials { username, password, identitytoken, registrytoken, ..Default::default() })
}

async fn ask_helper(name: &str, server: &str) -> Result<Option<DockerCredentials>, String> {
    let ask = async {
        let mut helper = tokio::process::Command::new(format!("docker-credential-{name}"));
        helper.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true);
        let mut helper = helper.spawn()?;
        if let Some(mut input) = helper.stdin.take() {
            // A helper with one answer need not read the question.
            let _ = input.write_all(server.as_bytes()).await;
        }
        helper.wait_with_output().await
    };
    let output = tokio::time::timeout(HELPER_TIMEOUT, ask).await.map_err(|_| "does not answer")?;
    let output = output.map_err(|error| format!("cannot be run: {error}"))?;
    if !output.status.success() {
        let has_none = String::from_utf8_lossy(&output.stdout).contains("credentials not found");
        return if has_none { Ok(None) } else { Err(format!("failed with {}", output.status)) };
    }
    let answer: Value = serde_json::from_slice(&output.stdout).map_err(|_| "does not answer in JSON")?;
    Ok(text(&answer, "Secret").map(|secret| match text(&answer, "Username") {
        Some(name) if name == TOKEN_USER => DockerCredentials { identitytoken: Some(secret), ..Default::default() },
        username => DockerCredentials { username, password: Some(secret), ..Default::default() },
    }))
}

fn text(map: &Value, key: &str) -> Option<String> {
    map[key].as_str().filter(|text| !text.is_empty()).map(String::from)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_login_goes_only_to_its_own_registry() {
        let auths = json!({HUB: {"auth": "aHViOmE6Yg=="}, "https://ghcr.io/v2": {"identitytoken": "t"}, "a:5000": {}});
        let login = |server| entry(&auths, server).and_then(stored);
        assert_eq!(login("docker.io").and_then(|it| it.username.zip(it.password)), Some(("hub".into(), "a:b".into())));
        assert_eq!(login("ghcr.io").and_then(|it| it.identitytoken).as_deref(), Some("t"));
        for other in ["ghcr.io.example", "ghcr.io:5000", "io", "a", "a:5000"] {
            assert!(login(other).is_none(), "{other}");
        }
    }
}
