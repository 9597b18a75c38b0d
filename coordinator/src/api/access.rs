//! Authentication: a token that may do anything, optionally one that may only read, and sessions, which only read.

use axum::extract::{Request, State};
use axum::http::header::AUTHORIZATION;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tokio::sync::watch;

use super::browser;
use crate::error::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Access {
    Read,
    Write,
}

type TokenDigest = [u8; 32];

/// Digests are compared, so that not even a token's length shows in the time that a refusal takes.
#[derive(Clone)]
pub struct Tokens {
    write: Option<TokenDigest>,
    read: Option<TokenDigest>,
    ticket: Option<watch::Sender<String>>,
}

fn digest(token: &str) -> TokenDigest {
    Sha256::digest(token.trim()).into()
}

pub fn random_token() -> String {
    hex::encode(rand::random::<[u8; 24]>())
}

impl Tokens {
    /// A blank token counts as none. Anybody could sign a session with it.
    pub fn new(write: &str, read: Option<&str>) -> Self {
        let [write, read] =
            [write, read.unwrap_or_default()].map(|token| (!token.trim().is_empty()).then(|| digest(token)));
        Self { write, read, ticket: None }
    }

    /// Has no token. A link's ticket opens one session, and the receiver then gets the next ticket.
    pub fn for_viewer() -> (Self, watch::Receiver<String>) {
        let (ticket, tickets) = watch::channel(random_token());
        (Self { write: None, read: Some(rand::random()), ticket: Some(ticket) }, tickets)
    }

    fn access(&self, token: &str) -> Option<Access> {
        let given = digest(token);
        let [writes, reads] = [self.write, self.read].map(|own| own.is_some_and(|own| own.ct_eq(&given).into()));
        if writes { Some(Access::Write) } else { reads.then_some(Access::Read) }
    }

    /// A proof, good until the second `expires`, that a right token was shown. Every coordinator with that token
    /// accepts it, and the token cannot be had from it.
    pub(super) fn open_session(&self, token: &str, expires: i64) -> Option<String> {
        self.access(token).and_then(|_| session(&digest(token), expires))
    }

    /// The same for the viewer's ticket, which is then spent.
    pub(super) fn redeem_ticket(&self, given: &str, expires: i64) -> Option<String> {
        let is_right = self.ticket.as_ref()?.send_if_modified(|ticket| {
            let is_right = digest(ticket).ct_eq(&digest(given)).into();
            if is_right {
                *ticket = random_token();
            }
            is_right
        });
        session(&self.read.filter(|_| is_right)?, expires)
    }

    pub(super) fn accepts_session(&self, given: &str, now: i64) -> bool {
        let expires = given.split_once('.').and_then(|(expires, _)| expires.parse().ok());
        let Some(expires) = expires.filter(|&expires| now < expires) else { return false };
        let mut own = [self.write, self.read].into_iter().filter_map(|key| session(&key?, expires));
        own.any(|own| own.as_bytes().ct_eq(given.as_bytes()).into())
    }
}

fn session(key: &TokenDigest, expires: i64) -> Option<String> {
    let signature = Hmac::<Sha256>::new_from_slice(key).ok()?.chain_update(expires.to_be_bytes()).finalize();
    Some(format!("{expires}.{}", hex::encode(signature.into_bytes())))
}

pub async fn require_token(State(tokens): State<Tokens>, mut request: Request, next: Next) -> Response {
    let folder = browser::leave_folder(&mut request);
    let header = request.headers().get(AUTHORIZATION).and_then(|header| header.to_str().ok()?.split_once(' '));
    let bearer = header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token);
    let access = match bearer {
        Some(token) => tokens.access(token),
        None if browser::is_signing_in(&request) => return browser::sign_in(&tokens, &folder, request).await,
        None => browser::has_session(&tokens, request.headers()).then_some(Access::Read),
    };
    match access {
        None => browser::unauthorized(request.headers(), None),
        Some(Access::Read) if !request.method().is_safe() => Error::ReadOnly.into_response(),
        Some(_) => next.run(request).await,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_ends_with_its_time_or_its_token_and_is_no_token_itself() {
        let tokens = Tokens::new("writer", Some("reader"));
        assert_eq!(tokens.open_session("stranger", 100), None);
        let session = tokens.open_session("reader", 100).unwrap();
        assert!(tokens.accepts_session(&session, 99));
        assert!(!tokens.accepts_session(&session, 100));
        assert!(!tokens.accepts_session(&session.replacen("100.", "900.", 1), 99));
        assert!(!Tokens::new("writer", Some("another")).accepts_session(&session, 99));
        assert_eq!(tokens.access(&session), None);
    }

    #[test]
    fn a_blank_token_lets_nobody_in() {
        let tokens = Tokens::new("writer", Some(" "));
        assert_eq!(tokens.access(""), None);
        assert!(!tokens.accepts_session(&session(&digest(""), 100).unwrap(), 99));
    }
}
