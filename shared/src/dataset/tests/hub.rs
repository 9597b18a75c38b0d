use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;

use crate::dataset::Finder;
use crate::dataset::hub::Hub;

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

#[test]
fn files_are_listed_and_fetched_and_the_token_stays_with_the_hub() {
    let storage = serve(|_, has_token| ("200 OK".into(), if has_token { "leaked" } else { "large" }));
    let endpoint = serve(move |path, has_token| match path {
        _ if !has_token => ("401 Unauthorized".into(), ""),
        "/api/datasets/o/n/tree/main/data?recursive=true" => (
            "200 OK\r\nlink: </more>; rel=\"next\"".into(),
            r#"[{"type": "file", "path": "data/b.csv"}, {"type": "directory", "path": "data/c.csv"}]"#,
        ),
        "/more" => {
            ("200 OK".into(), r#"[{"type": "file", "path": "data/a.csv"}, {"type": "file", "path": "data/x/a.csv"}]"#)
        }
        "/datasets/o/n/resolve/main/data/a.csv" => ("200 OK".into(), "small"),
        "/datasets/o/n/resolve/main/data/b.csv" => (format!("302 Found\r\nlocation: {storage}/blob"), ""),
        "/datasets/o/n/resolve/refs%2Fconvert%2Fparquet/a%20b.csv" => ("200 OK".into(), "converted"),
        _ => ("404 Not Found".into(), ""),
    });
    let fetch = |address: &str, token: Option<&str>| {
        let mut finder = Finder::new(Path::new(""));
        finder.hub = Hub { endpoint: format!("{endpoint}/"), token: token.map(str::to_owned) };
        let describe =
            |(name, file)| format!("{name}={}", std::fs::read_to_string::<std::path::PathBuf>(file).unwrap());
        finder.find(address).map(|files| files.into_iter().map(describe).collect::<Vec<_>>())
    };
    let both = ["hf://datasets/o/n/data/a.csv=small", "hf://datasets/o/n/data/b.csv=large"];
    assert_eq!(fetch("hf://datasets/o/n/data/*.csv", Some("secret")).unwrap(), both);
    assert!(fetch("hf://datasets/o/n@~parquet/a b.csv", Some("secret")).unwrap()[0].ends_with("=converted"));
    assert!(fetch("hf://datasets/o/n/data/a.csv", None).unwrap_err().contains("HF_TOKEN"));
    assert!(fetch("hf://datasets/o/n/ghost.csv", Some("secret")).unwrap_err().contains("404"));
    assert!(fetch("hf://datasets/o/n", None).unwrap_err().contains("OWNER/NAME/PATH"));
}
