use std::io::{self, Read};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use tar::{EntryType, Header};

use super::{Folder, PNG, brief, samples_of};
use crate::spec::Extensions;
use crate::submission::{Submission, UPLOAD_MEDIA_TYPE};

fn receive(body: impl Read, media_type: &str) -> Result<Submission, String> {
    Submission::from_upload(body, media_type, &Extensions::default()).map_err(|diagnostics| diagnostics.to_string())
}

/// An eval with these keys added, then the records.
fn upload(keys: Value, records: &[Value]) -> Result<Submission, String> {
    let mut eval = json!({"model": "a/b", "scorers": {"ok": {"type": "exact"}}});
    eval.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    let lines: Vec<_> = [json!({"eval": eval})].iter().chain(records).map(Value::to_string).collect();
    receive(lines.join("\n").as_bytes(), UPLOAD_MEDIA_TYPE)
}

fn row() -> Value {
    json!({"row": {"Input": "a", "Target": "b"}})
}

#[test]
fn a_submission_arrives_as_it_left() {
    let folder = Folder::new();
    folder.write("repo/big", vec![7; 2 << 20]).write("empty", "").write("dot.png", PNG);
    folder.write("private-name.csv", "Question,target,choices,setup\nOne?,x,\"x,y\",ls\nTwo?,y,\"x,y\",\n");
    let sent = folder.submit(
        "dataset: private-name.csv\nfewshot: {dataset: private-name.csv, count: 1}\nshuffle: 3\ngroup_by: row.question\n\
         params: {list: [[1, 2]]}\ninput: [{role: user, content: [{text: '{{ row.question }}'}, {image: dot.png}]}]\n\
         sandbox: {files: {/a: {path: repo}, /b: {path: empty}}}",
    );
    let mut body = Vec::new();
    sent.write_upload(&mut body).unwrap();
    assert!(!String::from_utf8_lossy(&body).contains("private-name"));
    let received = receive(body.as_slice(), UPLOAD_MEDIA_TYPE).unwrap();
    let all = |of: &Submission| {
        let assets: Vec<_> =
            of.assets.iter().map(|asset| (asset.name.clone(), asset.kind, asset.hash.clone())).collect();
        (json!(of.eval), assets, of.notes.clone(), of.samples().map(Result::unwrap).collect::<Vec<_>>())
    };
    assert_eq!(all(&received), all(&sent));
    assert_eq!((received.assets.len(), received.notes.len(), received.sample_count), (2, 1, 2));

    let last_line = body[..body.len() - 1].iter().rposition(|byte| *byte == b'\n').unwrap();
    assert!(receive(&body[..last_line], UPLOAD_MEDIA_TYPE).unwrap_err().contains("1 of 2 samples"));
}

#[test]
fn rows_and_bare_evals_are_taken_too() {
    assert_eq!(brief(&samples_of(&upload(json!({}), &[row(), row()]).unwrap())), ["1|a|b", "2|a|b"]);
    let yaml = "model: a/b\ndataset: [{input: a, target: b}]\nscorers: {ok: {type: exact}}";
    assert_eq!(receive(yaml.as_bytes(), "Application/YAML; charset=utf-8").unwrap().sample_count, 1);
    assert!(receive(yaml.as_bytes(), "text/plain").unwrap_err().contains("content type"));
}

#[test]
fn an_upload_is_validated_again() {
    let sample = |input: Value, target| json!({"sample": {"id": "1", "input": input, "target": target, "row": {}}});
    let image = json!([{"role": "user", "content": "é", "images": [{"media_type": "image/png", "data": "", "at": 1}]}]);
    for (keys, records, words) in [
        (json!({"tools": {"Submit": {"builtin": "bash"}}}), vec![row()], "Submit"),
        (json!({"params": {"a": [1, 2]}}), vec![row()], "one run"),
        (json!({"dataset": [{"input": "a"}]}), vec![row()], "leave this out"),
        (json!({"system": "{{ row.ghost }}"}), vec![sample(json!("a"), "b")], "`row.ghost` is undefined"),
        (json!({}), vec![sample(json!("a"), "")], "upload:2: the target is empty"),
        (json!({}), vec![sample(image, "b")], "not a place in its text"),
        (json!({}), vec![row(), sample(json!("a"), "b")], "upload:3: duplicate id"),
        (json!({}), vec![json!({"input": "a"})], "upload:2: expected a record"),
        (json!({}), vec![], "dataset: this is missing"),
    ] {
        let diagnostics = upload(keys, &records).unwrap_err();
        assert!(diagnostics.contains(words), "{diagnostics}");
    }
    let twice = r#"{"eval": {"model": "a/b", "model": "a/c"}}"#;
    assert!(receive(twice.as_bytes(), UPLOAD_MEDIA_TYPE).unwrap_err().contains("twice"));
}

#[test]
fn an_upload_reads_nothing_of_the_servers() {
    let folder = Folder::new();
    let rows = folder.write("rows.jsonl", r#"{"input": "a", "target": "b"}"#).path("rows.jsonl");
    let image = folder.write("dot.png", PNG).path("dot.png");
    for (keys, records, words) in [
        (json!({"dataset": rows}), vec![], "a server reads no path"),
        (json!({"fewshot": rows}), vec![row()], "a server reads no path"),
        (json!({"input": [{"image": image}]}), vec![row()], "no asset of this name"),
        (json!({"sandbox": {"files": {"/a": {"path": rows}}}}), vec![row()], "no asset of this name"),
        (json!({"sandbox": {"files": {"/a": {"path": "Cargo.toml"}}}}), vec![row()], "no asset of this name"),
    ] {
        let diagnostics = upload(keys, &records).unwrap_err();
        assert!(diagnostics.contains(words), "{diagnostics}");
    }
}

#[test]
fn an_uploaded_folder_cannot_unpack_elsewhere() {
    let send = |entries: &[(&str, EntryType)]| {
        let mut tar = tar::Builder::new(Vec::new());
        for (name, kind) in entries {
            let mut header = Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_entry_type(*kind);
            header.set_size(0);
            header.set_cksum();
            tar.append(&header, io::empty()).unwrap();
        }
        let asset = json!({"name": "repo", "folder": true, "data": BASE64_STANDARD.encode(tar.into_inner().unwrap())});
        upload(json!({"sandbox": {"files": {"/a": {"path": "repo"}}}}), &[json!({"asset": asset}), row()])
    };
    let (file, folder, link) = (EntryType::Regular, EntryType::Directory, EntryType::Symlink);
    assert_eq!(send(&[("./", folder), ("./a/", folder), ("./a/b", file)]).unwrap().assets.len(), 1);
    for entries in [
        &[("../a", file)][..],
        &[("/a", file)],
        &[("a", link), ("a/b", file)],
        &[("a", link), ("a", file)],
        &[("a", folder), ("a", link), ("a/b", file)],
        &[("a", EntryType::Link)],
        &[("a", EntryType::Char)],
    ] {
        assert!(send(entries).unwrap_err().contains("the asset `repo`"), "{entries:?}");
    }
}

#[test]
fn a_small_upload_cannot_grow_without_bound() {
    let many = vec!["{{ 'x' * 10000000 }}"; 1000];
    let tool = json!({"run": "true", "schema": {"type": "object", "examples": many}});
    for keys in [json!({"target": many}), json!({"tools": {"t": tool}})] {
        assert!(upload(keys, &[row()]).unwrap_err().contains("together give over 256 MiB"));
    }
    let tiny_values = format!("dataset: [{}]", "0,".repeat(2_000_000));
    assert!(receive(tiny_values.as_bytes(), "application/yaml").unwrap_err().contains("records of their own"));
}

#[test]
fn an_endless_line_is_refused() {
    assert!(receive(io::repeat(b' '), "application/json").unwrap_err().contains("over 64 MiB"));
    assert!(receive(io::repeat(b' '), UPLOAD_MEDIA_TYPE).unwrap_err().contains("over the limit"));
}
