//! Bearer tokens: one that may do anything, and optionally one that may only read.

use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::error::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

/// Digests are compared, so that not even a token's length shows in the time that a refusal takes.
#[derive(Clone)]
pub struct Tokens {
    write: [u8; 32],
    read: Option<[u8; 32]>,
}

fn digest(token: &str) -> [u8; 32] {
    Sha256::digest(token.trim()).into()
}

impl Tokens {
    pub fn new(write: &str, read: Option<&str>) -> Self {
        Self { write: digest(write), read: read.map(digest) }
    }

    pub fn access(&self, token: &str) -> Option<Access> {
        let given = digest(token);
        let [writes, reads] = [Some(self.write), self.read].map(|own| own.is_some_and(|own| own.ct_eq(&given).into()));
        let access = if writes { Some(Access::Write) } else { reads.then_some(Access::Read) };
        access.filter(|_| !token.trim().is_empty())
    }
}

pub async fn require_token(State(tokens): State<Tokens>, request: Request, next: Next) -> Response {
    let header = request.headers().get(AUTHORIZATION).and_then(|header| header.to_str().ok()?.split_once(' '));
    let token = header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token);
    match token.and_then(|token| tokens.access(token)) {
        None => ([(WWW_AUTHENTICATE, "Bearer")], Error::Unauthorized).into_response(),
        Some(Access::Read) if !request.method().is_safe() => Error::ReadOnly.into_response(),
        Some(_) => next.run(request).await,
    }
}
