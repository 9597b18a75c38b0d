//! Signs a browser in, and refuses requests that other pages in that browser make.
//!
//! A token from the form, or the viewer's ticket from `?ticket=`, is traded for a session cookie. An address ends up in
//! histories and logs, so a token is never taken from one, and a ticket works once.
//!
//! A browser sends a cookie to every port of its host, and on loopback those belong to any program. So there the cookie
//! is tied to a random folder, `/s/<random>/`, which another port's page cannot learn, and the same routes are served
//! under it.

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::header::{self, AsHeaderName};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};

use super::access::{Guard, Identity};
use crate::error::{Error, Result};
use crate::web;

const COOKIE: &str = "evalq_session";
const SESSION_SECONDS: i64 = 7 * 24 * 3600;
const LARGEST_FORM: usize = 8192;
/// Each may cost a query.
const MOST_COOKIES: usize = 8;

type Fields = Vec<(String, String)>;

fn text(headers: &HeaderMap, name: impl AsHeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

fn fields(encoded: &[u8]) -> Fields {
    serde_urlencoded::from_bytes(encoded).unwrap_or_default()
}

fn query(request: &Request) -> Fields {
    fields(request.uri().query().unwrap_or_default().as_bytes())
}

fn field<'a>(fields: &'a Fields, name: &str) -> Option<&'a str> {
    fields.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
}

fn names_loopback(headers: &HeaderMap) -> bool {
    text(headers, header::HOST).parse::<Authority>().is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    })
}

/// Whether the browser says that another origin's page made the request.
fn is_foreign(headers: &HeaderMap) -> bool {
    matches!(text(headers, "sec-fetch-site"), "cross-site" | "same-site")
}

/// Takes the session's folder off the path. Returns it, or `/`.
pub fn strip_session_prefix(request: &mut Request) -> String {
    let whole = request.uri().path_and_query().map_or("", |whole| whole.as_str());
    let split = whole.strip_prefix("/s/").and_then(|rest| rest.split_once('/'));
    let split = split.filter(|(name, _)| name.bytes().all(|byte| byte.is_ascii_hexdigit()));
    let Some((folder, Ok(rest))) = split.map(|(name, rest)| (format!("/s/{name}/"), format!("/{rest}").parse())) else {
        return "/".into();
    };
    *request.uri_mut() = rest;
    folder
}

/// Another page may link to ours, and may not load them in any other way.
pub(super) async fn signed_in(guard: &Guard, headers: &HeaderMap) -> Result<Option<Identity>> {
    if is_foreign(headers) && text(headers, "sec-fetch-dest") != "document" {
        return Ok(None);
    }
    let lines = headers.get_all(header::COOKIE).iter().filter_map(|line| line.to_str().ok());
    let cookies = lines.flat_map(|line| line.split(';')).filter_map(|cookie| cookie.trim().split_once('='));
    let sessions: Vec<_> = cookies.filter(|(name, _)| *name == COOKIE).take(MOST_COOKIES).collect();
    for (_, session) in sessions {
        if let Some(identity) = guard.by_session(session, jiff::Timestamp::now().as_second()).await? {
            return Ok(Some(identity));
        }
    }
    Ok(None)
}

/// Only a page's address takes a ticket. Pages are all at the top, so none can send the browser on to another host.
pub fn is_signing_in(request: &Request) -> bool {
    let is_page = request.uri().path().bytes().skip(1).all(|byte| byte.is_ascii_lowercase());
    match *request.method() {
        Method::GET => is_page && field(&query(request), "ticket").is_some(),
        Method::POST => is_page && !is_foreign(request.headers()),
        _ => false,
    }
}

/// Sets the cookie and sends the browser on to the same page, with no ticket in its address. Also signs out.
pub(super) async fn sign_in(guard: &Guard, folder: &str, request: Request) -> Result<Response> {
    let mut query = query(&request);
    let (request, body) = request.into_parts();
    let form = fields(&axum::body::to_bytes(body, LARGEST_FORM).await.unwrap_or_default());
    let headers = &request.headers;
    let cookie = |value: &str, path: &str, seconds: i64| {
        let secure = if text(headers, "x-forwarded-proto") == "https" { "; Secure" } else { "" };
        [(
            header::SET_COOKIE,
            format!("{COOKIE}={value}; Path={path}; Max-Age={seconds}; HttpOnly; SameSite=Lax{secure}"),
        )]
    };
    if field(&form, "sign_out").is_some() && signed_in(guard, headers).await?.is_some() {
        return Ok((cookie("", folder, 0), Redirect::to("/")).into_response());
    }
    let (identity, notice) = match (field(&form, "token"), field(&query, "ticket")) {
        (None, Some(ticket)) => (guard.by_ticket(ticket), "That link has been used, or was never right."),
        (token, _) => (guard.by_token(token.unwrap_or_default()).await?, "That token is not the right one."),
    };
    let expires = jiff::Timestamp::now().as_second() + SESSION_SECONDS;
    let Some(session) = identity.and_then(|identity| identity.session(expires)) else {
        return Ok(unauthorized(headers, Some(notice)));
    };
    let folder = match names_loopback(headers) {
        true => format!("/s/{}/", hex::encode(rand::random::<[u8; 10]>())),
        false => "/".into(),
    };
    query.retain(|(name, _)| name != "ticket");
    let page = web::address(request.uri.path().trim_start_matches('/'), &query);
    Ok((cookie(&session, &folder, SESSION_SECONDS), Redirect::to(&format!("{folder}{page}"))).into_response())
}

/// The sign-in form for a browser, and the API's error for anybody else.
pub fn unauthorized(headers: &HeaderMap, notice: Option<&str>) -> Response {
    let body = match text(headers, header::ACCEPT).contains("text/html") {
        true => web::sign_in_form(notice).into_response(),
        false => Error::Unauthorized.into_response(),
    };
    (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], body).into_response()
}

/// Refuses a page whose own name has been pointed at this machine (DNS rebinding).
pub async fn require_loopback(request: Request, next: Next) -> Response {
    if names_loopback(request.headers()) {
        return next.run(request).await;
    }
    (StatusCode::FORBIDDEN, "this viewer answers only to localhost and loopback addresses\n").into_response()
}

/// Forbids other pages to frame, embed or keep a handle on a response, and turns off caching and the referrer.
pub async fn security_headers(mut response: Response) -> Response {
    for (name, value) in [
        ("content-security-policy", web::CONTENT_POLICY.as_str()),
        ("cross-origin-opener-policy", "same-origin"),
        ("cross-origin-resource-policy", "same-origin"),
        ("x-content-type-options", "nosniff"),
        ("referrer-policy", "no-referrer"),
        ("cache-control", "no-store"),
    ] {
        response
            .headers_mut()
            .extend(HeaderValue::from_str(value).map(|value| (header::HeaderName::from_static(name), value)));
    }
    response
}
