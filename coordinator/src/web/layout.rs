//! The layout of every page. The style sheet and the script are inline, so a page is one request.

use std::sync::LazyLock;

use axum::response::{Html, IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use sha2::{Digest, Sha256};

const STYLE: &str = include_str!("style.css");
const SCRIPT: &str = include_str!("live.js");

/// Lets exactly our style sheet and script run, and nothing load from anywhere else.
pub static CONTENT_POLICY: LazyLock<String> = LazyLock::new(|| {
    let [style, script] = [STYLE, SCRIPT].map(|text| BASE64_STANDARD.encode(Sha256::digest(text)));
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; img-src data:; \
         connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    )
});

pub struct Page {
    title: String,
    body: Markup,
    live: bool,
}

impl Page {
    pub fn new(title: impl Into<String>, body: Markup) -> Self {
        Self { title: title.into(), body, live: false }
    }

    /// While a page is live, the script fetches it again and again, and replaces each `data-live` part by its id.
    pub fn live(self, live: bool) -> Self {
        Self { live, ..self }
    }
}

impl IntoResponse for Page {
    fn into_response(self) -> Response {
        let body = html! {
            a.skip href="#main" { "Skip to the content" }
            header.top {
                a.brand href="./" { "evalq" }
                nav aria-label="Site" {
                    @for (name, page) in [("Runs", "./"), ("Table", "table"), ("Compare", "compare"), ("Fleet", "fleet")] {
                        a href=(page) aria-current=[(self.title == name).then_some("page")] { (name) }
                    }
                }
                span #connection role="status" {}
                form method="post" action="./" { button.quiet name="sign_out" { "Sign out" } }
            }
            main #main data-poll[self.live] { (self.body) }
            script type="module" { (PreEscaped(SCRIPT)) }
        };
        document(&self.title, body).into_response()
    }
}

fn document(title: &str, body: Markup) -> Html<String> {
    let document = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · evalq" }
                link rel="icon" href="data:,";
                style { (PreEscaped(STYLE)) }
            }
            body { (body) }
        }
    };
    Html(document.into_string())
}

pub fn sign_in_form(notice: Option<&str>) -> Html<String> {
    let body = html! {
        main.sign-in {
            form.card method="post" {
                h1 { "Sign in to evalq" }
                @if let Some(notice) = notice { p.notice.bad role="alert" { (notice) } }
                label { "Token" input type="password" name="token" autocomplete="current-password" required autofocus; }
                button { "Sign in" }
                p.muted {
                    "A coordinator takes your " code { "EVALQ_TOKEN" } " or its read token. For " code { "evalq view" }
                    ", open the last link that it printed."
                }
            }
        }
    };
    document("Sign in", body)
}

/// A table that scrolls sideways in a narrow window. A title that starts with `#` heads a column of numbers.
pub fn table<'a>(titles: impl IntoIterator<Item = &'a str>, rows: Markup) -> Markup {
    html! {
        .card.scroll {
            table {
                thead { tr {
                    @for title in titles {
                        th.num[title.starts_with('#')] scope="col" { (title.strip_prefix('#').unwrap_or(title)) }
                    }
                } }
                tbody { (rows) }
            }
        }
    }
}

/// Links to the neighbouring pages, which the keys `p` and `n` follow.
pub fn pager(previous: (&str, Option<String>), next: (&str, Option<String>)) -> Markup {
    html! {
        @if previous.1.is_some() || next.1.is_some() {
            nav.pager aria-label="Pages" {
                @for ((name, address), rel, key) in [(previous, "prev", "p"), (next, "next", "n")] {
                    @if let Some(address) = address {
                        a.button href=(address) rel=(rel) aria-keyshortcuts=(key) { (name) kbd { (key) } }
                    } @else {
                        span.button.off { (name) }
                    }
                }
            }
        }
    }
}

pub fn fact(name: &str, value: impl maud::Render) -> Markup {
    html! { div { dt { (name) } dd { (value) } } }
}
