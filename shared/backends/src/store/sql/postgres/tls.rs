//! Gives a Postgres URL the meaning that libpq gives it, where sqlx would check less of the server's certificate.

use std::path::Path;

use reqwest::Url;

use crate::store::{Result, StoreError};

const MODES: [&str; 6] = ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"];
/// Adds no certificate to the system's, and hides `PGSSLROOTCERT` from sqlx.
const NO_ROOTS: &str = "/dev/null";

/// The URL with the mode and the root certificate that hold, by the URL first and then by `variable`.
pub(super) fn as_libpq_reads(url: &str, variable: impl Fn(&str) -> Option<String>) -> Result<String> {
    let refuse = |message: String| Err(StoreError::Failed(message));
    let mut url = match Url::parse(url) {
        Ok(url) => url,
        Err(error) => return refuse(format!("the database URL is not valid: {error}")),
    };
    let setting = |keys: &[&str], name: &str| {
        let given = url.query_pairs().filter(|(key, _)| keys.contains(&key.as_ref())).last();
        given.map(|(_, value)| value.into_owned()).or_else(|| variable(name)).filter(|value| !value.is_empty())
    };
    let required = setting(&["requiressl"], "PGREQUIRESSL").is_some_and(|value| value.starts_with('1'));
    let mode = setting(&["sslmode", "ssl-mode"], "PGSSLMODE").map(|mode| mode.to_ascii_lowercase());
    let usual = || Some(format!("{}/.postgresql/root.crt", variable("HOME")?)).filter(|file| Path::new(file).exists());
    let root = setting(&["sslrootcert", "ssl-root-cert", "ssl-ca"], "PGSSLROOTCERT").or_else(usual);
    let (mode, root) = match (mode.as_deref().or(required.then_some("require")), root.as_deref()) {
        (Some(mode), _) if !MODES.contains(&mode) => {
            return refuse(format!("`sslmode` or PGSSLMODE is `{mode}`, and must be one of {}", MODES.join(", ")));
        }
        (None | Some("verify-full"), Some("system")) => ("verify-full", NO_ROOTS),
        (_, Some("system")) => return refuse("`sslrootcert=system` goes only with `sslmode=verify-full`".into()),
        (Some("require"), Some(root)) => ("verify-ca", root),
        (mode, root) => (mode.unwrap_or("prefer"), root.unwrap_or(NO_ROOTS)),
    };
    // In a variable, sqlx also takes the certificate itself.
    let file = Some(root).filter(|root| !root.trim_start().starts_with("-----BEGIN"));
    if let Some(Err(error)) = file.filter(|_| mode.starts_with("verify")).map(std::fs::File::open) {
        return refuse(format!("the root certificate `{}` cannot be read: {error}", file.unwrap_or_default()));
    }
    // The last value of a key wins.
    url.query_pairs_mut().append_pair("sslmode", mode).extend_pairs(file.map(|file| ("sslrootcert", file)));
    Ok(url.into())
}
