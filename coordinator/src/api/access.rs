//! Authentication: the operator's token, optionally one that may only read, people's tokens, and sessions, which read and
//! use the pages' own buttons.
//!
//! A person's token is looked up for each request, so every coordinator knows at once that it is new or revoked.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::AUTHORIZATION;
use axum::middleware::Next;
use axum::response::Response;
use evalq_backends::store::{Store, TokenRow};
use hmac::{Hmac, KeyInit, Mac};
use http_body_util::BodyExt;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::browser;
use super::connections::Connection;
use crate::error::{Error, Result};
use crate::people::Caller;
use crate::web::{FormKey, STEERING_PATH};

/// Starts every person's token, so that no other is looked up, and so that scanners for secrets can know one.
const PERSONAL: &str = "evalq_";
/// How often a request that goes on is checked for a revoked token.
const RECHECK: Duration = Duration::from_secs(2);

/// The tokens that the settings give.
#[derive(Clone)]
pub struct Tokens {
    known: Arc<[Identity]>,
    ticket: Option<watch::Sender<String>>,
}

/// Digests are compared, so that not even a token's length shows in the time that a refusal takes.
#[derive(Clone)]
pub(super) struct Identity {
    caller: Caller,
    digest: String,
}

pub(super) fn digest(token: &str) -> String {
    hex::encode(Sha256::digest(token.trim()))
}

fn are_equal(a: &str, b: &str) -> bool {
    a.as_bytes().ct_eq(b.as_bytes()).into()
}

pub fn random_token() -> String {
    hex::encode(rand::random::<[u8; 24]>())
}

pub(super) fn personal_token() -> String {
    format!("{PERSONAL}{}", random_token())
}

/// Whether a token may have this name, which then needs no escaping in an address or a cookie.
pub(super) fn is_name(name: &str) -> bool {
    name.len() <= 64
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._@-".contains(&byte))
}

impl Tokens {
    /// A blank token counts as none. Anybody could sign a session with it.
    pub fn new(operator: &str, read: Option<&str>) -> Self {
        let given = [(Caller::Operator, operator), (Caller::Reader, read.unwrap_or_default())];
        let given = given.into_iter().filter(|(_, token)| !token.trim().is_empty());
        Self { known: given.map(|(caller, token)| Identity { caller, digest: digest(token) }).collect(), ticket: None }
    }

    /// Has no token that anybody knows. A link's ticket opens one session, and the receiver then gets the next ticket.
    pub fn for_viewer() -> (Self, watch::Receiver<String>) {
        let (ticket, tickets) = watch::channel(random_token());
        (Self { ticket: Some(ticket), ..Self::new("", Some(&random_token())) }, tickets)
    }
}

impl Identity {
    fn of(token: TokenRow) -> Option<Self> {
        Some(Self { caller: Caller::Person(token.name), digest: token.digest? })
    }

    fn form_key(&self) -> FormKey {
        FormKey(digest(&format!("form {}", self.digest)))
    }

    /// A proof, good until the second `expires`, that this token was shown. Every coordinator that knows the token
    /// accepts it, and the token cannot be had from it.
    pub(super) fn session(&self, expires: i64) -> Option<String> {
        let key = Hmac::<Sha256>::new_from_slice(self.digest.as_bytes()).ok()?;
        let signature = hex::encode(key.chain_update(expires.to_be_bytes()).finalize().into_bytes());
        Some(format!("{expires}.{signature}.{}", self.caller.name()))
    }
}

/// Tells who is behind a token, a ticket or a session.
#[derive(Clone)]
pub(super) struct Guard {
    pub tokens: Tokens,
    pub store: Store,
}

impl Guard {
    pub(super) async fn by_token(&self, token: &str) -> Result<Option<Identity>> {
        let given = digest(token);
        match self.tokens.known.iter().find(|known| are_equal(&known.digest, &given)) {
            None if token.trim().starts_with(PERSONAL) => {
                Ok(self.store.token_with_digest(&given).await?.and_then(Identity::of))
            }
            known => Ok(known.cloned()),
        }
    }

    /// The viewer's ticket is then spent.
    pub(super) fn by_ticket(&self, given: &str) -> Option<Identity> {
        let is_right = self.tokens.ticket.as_ref()?.send_if_modified(|ticket| {
            let is_right = are_equal(&digest(ticket), &digest(given));
            if is_right {
                *ticket = random_token();
            }
            is_right
        });
        self.tokens.known.first().filter(|_| is_right).cloned()
    }

    pub(super) async fn by_session(&self, given: &str, now: i64) -> Result<Option<Identity>> {
        let mut parts = given.splitn(3, '.');
        let expires = parts.next().and_then(|expires| expires.parse::<i64>().ok());
        let Some(expires) = expires.filter(|&expires| now < expires) else { return Ok(None) };
        let signers = match parts.nth(1).filter(|name| is_name(name)) {
            Some(name) => Vec::from_iter(self.store.token(name).await?.and_then(Identity::of)),
            None => self.tokens.known.to_vec(),
        };
        Ok(signers.into_iter().find(|signer| signer.session(expires).is_some_and(|own| are_equal(&own, given))))
    }

    /// While the database is away nothing can be revoked, so the request goes on.
    async fn close_when_revoked(self, digest: String, connection: CancellationToken) {
        loop {
            sleep(RECHECK).await;
            if let Ok(None) = self.store.token_with_digest(&digest).await {
                return connection.cancel();
            }
        }
    }
}

pub(super) async fn require_token(State(guard): State<Guard>, mut request: Request, next: Next) -> Result<Response> {
    let folder = browser::strip_session_prefix(&mut request);
    let header = request.headers().get(AUTHORIZATION).and_then(|header| header.to_str().ok()?.split_once(' '));
    let bearer = header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token);
    let (identity, is_browser) = match bearer {
        Some(token) => (guard.by_token(token).await?, false),
        None if browser::is_signing_in(&request) => return browser::sign_in(&guard, &folder, request).await,
        None => (browser::signed_in(&guard, request.headers()).await?, true),
    };
    let Some(identity) = identity else { return Ok(browser::unauthorized(request.headers(), None)) };
    request.extensions_mut().insert(identity.form_key());
    let Identity { caller, digest } = identity;
    let only_reads = caller == Caller::Reader || (is_browser && request.uri().path() != STEERING_PATH);
    if only_reads && !request.method().is_safe() {
        return Err(Error::Forbidden("this token may only read".into()));
    }

    let connection = request.extensions().get::<Arc<Connection>>();
    let reservation = connection.map(|connection| connection.reserve(&caller).ok_or(Error::Busy)).transpose()?;
    let watch = connection.filter(|_| matches!(caller, Caller::Person(_))).map(|connection| {
        AbortOnDropHandle::new(tokio::spawn(guard.close_when_revoked(digest, connection.closed.clone())))
    });
    request.extensions_mut().insert(caller);
    Ok(next.run(request).await.map(|body| holding(body, (reservation, watch))))
}

/// The same body, which keeps `held` for as long as it is being sent.
fn holding(body: Body, held: impl Send + 'static) -> Body {
    Body::new(body.map_err(move |error| {
        let _ = &held;
        error
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn guard_with(folder: &tempfile::TempDir, read: &str) -> Guard {
        let store = Store::sqlite(&folder.path().join("evalq.db")).await.unwrap();
        Guard { tokens: Tokens::new("writer", Some(read)), store }
    }

    async fn caller(guard: &Guard, session: &str, now: i64) -> Option<Caller> {
        guard.by_session(session, now).await.unwrap().map(|identity| identity.caller)
    }

    #[tokio::test]
    async fn a_session_ends_with_its_time_or_its_token_and_is_no_token_itself() {
        let folder = tempfile::tempdir().unwrap();
        let guard = guard_with(&folder, "reader").await;
        assert!(guard.by_token("stranger").await.unwrap().is_none());
        let session = guard.by_token("reader").await.unwrap().unwrap().session(100).unwrap();
        assert_eq!(caller(&guard, &session, 99).await, Some(Caller::Reader));
        assert_eq!(caller(&guard, &session, 100).await, None);
        assert_eq!(caller(&guard, &session.replacen("100.", "900.", 1), 99).await, None);
        assert_eq!(caller(&guard_with(&folder, "another").await, &session, 99).await, None);
        assert!(guard.by_token(&session).await.unwrap().is_none());
    }

    #[tokio::test]
    async fn a_blank_token_lets_nobody_in() {
        let folder = tempfile::tempdir().unwrap();
        let guard = guard_with(&folder, " ").await;
        assert!(guard.by_token("").await.unwrap().is_none());
        let forged = Identity { caller: Caller::Reader, digest: digest("") }.session(100).unwrap();
        assert_eq!(caller(&guard, &forged, 99).await, None);
    }
}
