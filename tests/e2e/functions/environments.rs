//! What a function can see, what `validate` finds, and which workers take its run.

use std::process::Command;

use evalq_core::report::RunStatus;
use serde_json::{Value, json};

use super::{cases, lab, scorer, scores};
use crate::support::{API_KEY, Cluster, Lab, test_python, until_some};

/// A new virtual environment with version `version` of `shelf`, installed from the lab's own folder as editable.
fn environment(lab: &Lab, name: &str, version: &str) -> String {
    let folder = lab.path(name);
    assert!(Command::new(test_python()).args(["-m", "venv", "--without-pip"]).arg(&folder).status().unwrap().success());
    let site = folder.join("lib").read_dir().unwrap().next().unwrap().unwrap().path().join("site-packages");
    let site = site.to_str().unwrap();
    lab.write("project/shelf/__init__.py", "SIZE = 3");
    lab.write(&format!("{site}/shelf.pth"), lab.path("project").to_str().unwrap());
    lab.write(&format!("{site}/shelf-{version}.dist-info/METADATA"), format!("Name: shelf\nVersion: {version}\n"));
    folder.join("bin/python").to_str().unwrap().into()
}

fn eval(rows: &[&str]) -> Value {
    json!({"model": "replay/a", "dataset": cases(rows), "scorers": scorer("score")})
}

#[test]
fn it_sees_its_environment_and_the_evals_modules_and_nothing_else() {
    let lab = lab(r#"
import socket, shelf, helper, parts.inner
def text(path):
    try: return open(path).read()
    except OSError: return ""
def score(trial): return eval(trial.row["case"])
"#);
    lab.set_env("EVALQ_PYTHON", environment(&lab, "venv", "1.0"));
    for file in ["helper.py", "parts/__init__.py", "parts/inner.py", "data/table.txt", "named.txt"] {
        lab.write(file, "# here");
    }
    let private = [".env", "answers.jsonl", "project/.env", "project/notes.txt", "project/shelf/.env", "venv/pip.conf"];
    private.iter().for_each(|file| lab.write(file, "secret"));
    std::os::unix::fs::symlink(".env", lab.path("link.py")).unwrap();
    let mut claims = Vec::from(private.map(|file| format!("not text({file:?}) and not text({:?})", lab.path(file))));
    claims.extend([
        "shelf.SIZE == 3 and text('data/table.txt') == text('named.txt') == '# here'".into(),
        format!("{API_KEY:?} not in str(os.environ) and os.getuid() != 0"),
        "[name for _, name in socket.if_nameindex()] == ['lo']".into(),
        "not any(os.access(path, os.W_OK) for path in ['.', '/', shelf.__file__, os.__file__, evalq.__file__])".into(),
        "os.access('/tmp', os.W_OK) and not text('link.py')".into(),
    ]);
    let mut eval = eval(&Vec::from_iter(claims.iter().map(String::as_str)));
    (eval["python"], eval["sandbox"]) = (json!({"files": ["data"]}), json!({"files": {"a": {"path": "named.txt"}}}));
    let run: RunStatus = lab.start_run(eval, &[]).answers().json();
    for (claim, score) in claims.iter().zip(scores(&lab, &run)) {
        assert_eq!(score.value, Some(1.), "{claim}: {score:?}");
    }
}

#[test]
fn validate_finds_each_mistake_at_its_key_and_runs_no_code_outside_the_sandbox() {
    let lab = lab(r#"
def two(trial, other): pass
def bare(trial, order): pass
def odd(trial, file: os.PathLike): pass
def late(trial): import no_such_package
"#);
    let mark = lab.path("mark");
    lab.write("json.py", format!("open({mark:?}, 'w')"));
    lab.write("lacks.py", "import no_such_package");
    lab.write("broken.py", "def (");
    lab.write("exits.py", "import os\nos._exit(1)");
    let mistakes = [
        ("scorers", "own.py", "such as `shop.py:lookup`"),
        ("scorers", "../own.py:two", "without `..`"),
        ("scorers", "none.py:two", "No such file"),
        ("scorers", "own.py:tow", "has no function `tow`; it has two"),
        ("scorers", "own.py:two", "one argument"),
        ("scorers", "own.py:late", "No module named 'no_such_package'"),
        ("scorers", "lacks.py:it", "No module named 'no_such_package'"),
        ("scorers", "broken.py:it", "SyntaxError"),
        ("scorers", "exits.py:it", "Python ended"),
        ("scorers", "json.py:it", "FileNotFoundError"),
        ("tools", "own.py:bare", "`order` needs a type"),
        ("tools", "own.py:odd", "`PathLike` has no JSON Schema"),
    ];
    for (key, function, expected) in mistakes {
        let entry = if key == "tools" {
            json!({"function": function})
        } else {
            json!({"type": "python", "function": function})
        };
        let said =
            lab.evalq(&["validate", lab.eval(json!({"dataset": cases(&[""]), key: {"ok": entry}}))]).exits(2).stderr;
        assert!(said.contains(&format!("{key}.ok.function")) && said.contains(expected), "{said}");
    }
    assert!(!mark.exists());
}

#[test]
fn only_a_worker_with_the_submitters_packages_takes_the_run() {
    let lab = lab("import shelf, helper\ndef score(trial): return shelf.SIZE + helper.MORE");
    lab.write("helper.py", "MORE = 4");
    let (same, other) = (environment(&lab, "same", "1.0"), environment(&lab, "other", "2.0"));
    lab.set_env("EVALQ_PYTHON", &same);
    let cluster = Cluster::new(&lab);
    let _other = cluster.worker_with(&[], &[("EVALQ_PYTHON", &other)]);
    let run = lab.submit(eval(&[""; 5]));
    ["own.py", "helper.py"].iter().for_each(|file| std::fs::remove_file(lab.path(file)).unwrap());
    let says_why = |run: &RunStatus| run.reason.as_ref().is_some_and(|why| why.contains("shelf 2.0 in place of 1.0"));
    assert_eq!(until_some("the reason", || Some(lab.status(&run)).filter(says_why)).trials.pending, 5);
    let _same = cluster.worker_with(&[], &[("EVALQ_PYTHON", &same)]);
    assert_eq!(lab.wait(&run).scores["ok"].mean, Some(7.));
}
