//! The places for chunks outside the database: a folder, and a real S3 server.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use evalq_backends::objects::{self, ObjectError, Objects};
use evalq_backends::retry::retry_outages;
use reqwest::Url;
use tempfile::TempDir;

suite!([folder, s3], [objects_come_back_until_they_are_deleted]);

struct Place {
    objects: Arc<dyn Objects>,
    /// It stops when its stdin closes.
    server: Option<Child>,
    _folder: TempDir,
}

impl Drop for Place {
    fn drop(&mut self) {
        self.server.iter_mut().for_each(|server| drop(server.wait()));
    }
}

async fn folder() -> Place {
    let folder = TempDir::with_prefix("a%41 ?#é").unwrap();
    let url = Url::from_file_path(folder.path().join("not/made/yet")).unwrap();
    Place { objects: objects::open(url.as_str(), []).unwrap(), server: None, _folder: folder }
}

async fn s3() -> Place {
    evalq_core::tls::install_tls_provider();
    let folder = TempDir::new().unwrap();
    let mut hold = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/services"));
    hold.args(["hold", "s3"]).env("EVALQ_SERVICES_DIR", folder.path()).process_group(0);
    let mut server = hold.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let export = BufReader::new(server.stdout.take().unwrap()).lines().next().expect("no S3 server").unwrap();
    let url = Url::parse(export.split_once('=').unwrap().1).unwrap();
    let variables = [
        ("AWS_ENDPOINT_URL", url.origin().ascii_serialization()),
        ("AWS_ACCESS_KEY_ID", url.username().into()),
        ("AWS_SECRET_ACCESS_KEY", url.password().unwrap().into()),
    ];
    let objects = objects::open("s3://evalq/some/prefix", variables.map(|(name, value)| (name.into(), value)));
    Place { objects: objects.unwrap(), server: Some(server), _folder: folder }
}

async fn objects_come_back_until_they_are_deleted(place: Place) {
    let (objects, content) = (&*place.objects, Vec::from_iter((0..600_000).map(|at| (at % 251) as u8)));
    retry_outages("it to start", || objects::probe(objects)).await.unwrap();
    assert_eq!(objects.get("a/b").await.unwrap(), None);
    for _ in 0..2 {
        objects.put("a/b", content.clone().into()).await.unwrap();
        assert!(objects.get("a/b").await.unwrap().unwrap() == content);
    }
    for _ in 0..2 {
        objects.delete("a/b").await.unwrap();
        assert_eq!(objects.get("a/b").await.unwrap(), None);
    }
}

#[tokio::test]
async fn a_folder_that_cannot_be_made_is_no_outage() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let objects = objects::open(Url::from_file_path(file.path()).unwrap().as_str(), []).unwrap();
    assert!(matches!(objects::probe(&*objects).await, Err(ObjectError::Refused(_))));
}

#[test]
fn a_bad_url_is_refused_and_not_repeated() {
    for url in ["", "bucket", "gs://bucket", "s3://", "s3://key:secret@bucket", "file://folder/here", "s3://bucket"] {
        let why = objects::open(url, []).err().unwrap_or_else(|| panic!("{url} was taken"));
        assert!(!why.contains("secret") && (why.contains("s3://BUCKET") || why.contains("no credentials")), "{why}");
    }
}
