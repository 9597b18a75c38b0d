//! The web pages. They are made on the server; a small script keeps the live parts fresh.
//!
//! Every page is at the top of the path and every link is relative, so they work under any folder. All text goes
//! through maud's escaping: only our own style sheet and script, and sanitised Markdown, are written raw.

mod background;
mod charts;
mod compare;
mod files;
mod filter;
mod fleet;
mod forks;
mod grid;
mod layout;
mod markdown;
mod messages;
mod pair;
mod plot;
mod run;
mod runs;
mod samples;
mod steering;
mod steps;
mod trial;
mod words;

use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use maud::html;
use serde::Serialize;

use self::background::Background;
use self::layout::Page;
pub use self::layout::{CONTENT_POLICY, sign_in_form};
pub use self::steering::{FormKey, STEERING_PATH};
use crate::Coordinator;
use crate::error::Error;
use crate::extract::Params;
use crate::reports::Comparison;
use crate::reports::grid::Grid;

pub fn pages(coordinator: Coordinator) -> Router {
    Router::new()
        .route("/", get(runs::page))
        .route("/run", get(run::page))
        .route("/trial", get(trial::page))
        .route("/compare", get(compare::page))
        .route("/pair", get(pair::page))
        .route("/files", get(files::page))
        .route("/table", get(grid::page))
        .route(STEERING_PATH, post(steering::steer))
        .route("/fleet", get(fleet::page))
        .route("/{unknown}", get(async || ErrorPage(Error::NotFound("there is no such page".into()))))
        .layer(Extension(Background::<Comparison>::new()))
        .layer(Extension(Background::<Grid>::new()))
        .with_state(coordinator)
}

pub fn address(page: &str, query: &impl Serialize) -> String {
    match serde_urlencoded::to_string(query).unwrap_or_default().as_str() {
        "" => page.into(),
        query => format!("{page}?{query}"),
    }
}

/// A page's query. A bad one is shown as a page, and not as the API's JSON.
type PageQuery<T> = Result<Params<T>, Error>;

struct ErrorPage(Error);

impl<E: Into<Error>> From<E> for ErrorPage {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for ErrorPage {
    fn into_response(self) -> Response {
        let title = match self.0 {
            Error::NotFound(_) => "Not found",
            Error::Invalid(_) => "That cannot be shown",
            Error::Forbidden(_) | Error::Conflict(_) => "That cannot be done",
            _ => "Something went wrong",
        };
        let body = html! {
            .empty { h1 { (title) } p { (self.0) } p { a href="./" { "Back to the runs" } } }
        };
        (self.0.status(), Page::new(title, body)).into_response()
    }
}
