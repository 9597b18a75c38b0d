use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use evalq_core::diagnostics::Diagnostic;

use crate::dataset::Finder;
use crate::dataset::hub::Hub;
use crate::spec::Places;

/// A stand-in on loopback that answers each request with the status, headers and body that `answer` gives.
fn serve(answer: impl Fn(&str, bool) -> (String, &'static str) + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            let head: Vec<_> =
                BufReader::new(&stream).lines().map(Result::unwrap).take_while(|l| !l.is_empty()).collect();
            let has_token = head.iter().any(|line| line == "authorization: Bearer secret");
            let (status, body) = answer(head[0].split(' ').nth(1).unwrap(), has_token);
            write!(stream, "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len())
                .unwrap();
        }
    });
    address
}

/// Each file as `address=content`.
fn fetch(endpoint: &str, address: &str, token: Option<&str>) -> Result<Vec<String>, Diagnostic> {
    let mut finder = Finder::new(Path::new(""));
    finder.hub = Hub { endpoint: format!("{endpoint}/"), token: token.map(str::to_owned) };
    let files = finder.find(address).map_err(|problem| problem.diagnostic(&Places::default()))?;
    Ok(files.iter().map(|(name, file)| format!("{name}={}", std::fs::read_to_string(file).unwrap())).collect())
}

#[test]
fn files_are_listed_and_fetched_and_the_token_stays_with_the_hub() {
    let storage = serve(|path, has_token| match path {
        _ if has_token => ("400 Leaked".into(), ""),
        "/more" => {
            ("200 OK".into(), r#"[{"type": "file", "path": "data/a.csv"}, {"type": "file", "path": "data/x/a.csv"}]"#)
        }
        "/blob" => ("302 Found\r\nlocation: /moved".into(), ""),
        _ => ("200 OK".into(), "large"),
    });
    let hub = serve(move |path, has_token| match path {
        _ if !has_token => ("401 Unauthorized".into(), ""),
        "/api/datasets/o/n/tree/main/data?recursive=true" => (
            format!("200 OK\r\nlink: <{storage}/more>; rel=\"next\""),
            r#"[{"type": "file", "path": "data/b.csv"}, {"type": "directory", "path": "data/c.csv"}]"#,
        ),
        "/datasets/o/n/resolve/main/data/a.csv" => ("307 Temporary Redirect\r\nlocation: /cache".into(), ""),
        "/cache" => ("200 OK".into(), "small"),
        "/datasets/o/n/resolve/main/data/b.csv" => (format!("302 Found\r\nlocation: {storage}/blob"), ""),
        "/datasets/o/n/resolve/refs%2Fconvert%2Fparquet/a%20b.csv" => ("200 OK".into(), "converted"),
        _ => ("404 Not Found".into(), ""),
    });
    let both = ["hf://datasets/o/n/data/a.csv=small", "hf://datasets/o/n/data/b.csv=large"];
    assert_eq!(fetch(&hub, "hf://datasets/o/n/data/*.csv", Some("secret")).unwrap(), both);
    for revision in ["~parquet", "refs/convert/parquet", "refs%2Fconvert%2Fparquet"] {
        let files = fetch(&hub, &format!("hf://datasets/o/n@{revision}/a b.csv"), Some("secret")).unwrap();
        assert!(files[0].ends_with("=converted"));
    }
}

#[test]
fn a_busy_hub_is_asked_again_and_a_refusal_is_explained() {
    let asked = AtomicUsize::new(0);
    let hub = serve(move |path, _| match path.rsplit('/').next().unwrap() {
        "busy" if asked.fetch_add(1, Ordering::Relaxed) > 0 => ("200 OK".into(), "at last"),
        "busy" => ("429 Too Many Requests\r\nratelimit: \"resolvers\";r=0;t=0".into(), ""),
        "down" => ("503 Service Unavailable\r\nretry-after: 0".into(), ""),
        "gated" => ("403 Forbidden\r\nx-error-code: GatedRepo".into(), ""),
        "private" => ("401 Unauthorized".into(), ""),
        _ => ("404 Not Found\r\nx-error-message: Invalid rev id".into(), ""),
    });
    let fetch = |path| fetch(&hub, &format!("hf://datasets/o/n/{path}"), None);
    assert_eq!(fetch("busy").unwrap(), ["hf://datasets/o/n/busy=at last"]);
    for (path, words, is_service_error) in [
        ("down", "503", true),
        ("gated", "terms", true),
        ("private", "HF_TOKEN", true),
        ("ghost", "Invalid rev id", false),
        ("", "OWNER/NAME/PATH", false),
    ] {
        let diagnostic = fetch(path).unwrap_err();
        assert!(
            diagnostic.message.contains(words) && diagnostic.is_service_error == is_service_error,
            "{diagnostic:?}"
        );
    }
}
