//! Runs the examples in the docs and in `examples/`, with the stand-in in place of the providers that they name.
//!
//! A YAML block that starts with `name:` is a whole eval. A block after a line that is only "`PATH`:" is a file that
//! the page's evals use.

use std::fs;
use std::path::Path;
use std::process::Command;

use evalq_core::report::RunStatus;
use serde_json::Value;

use crate::support::markdown::{Block, ROOT, blocks, pages};
use crate::support::{API_KEY, Lab, say, test_image, test_python};

/// On these pages, every other YAML block is run too, as part of [`MINIMAL`].
const PAGES_RUN_WHOLE: [&str; 4] = ["tools.md", "scoring.md", "sandboxes.md", "trials.md"];
const MINIMAL: [(&str, &str); 3] = [
    ("model:", "openai/gpt-6-luna"),
    ("dataset:", "[{input: Hello, target: '42', task: greet, topic: sums, difficulty: hard}]"),
    ("scorers:", "{tests: {type: command, run: 'true'}}"),
];

fn lab() -> Lab {
    let lab = Lab::new();
    let provider = |name| format!("[providers.{name}]\napi = 'openai-chat'\nbase_url = '{}'\n", lab.model.base_url());
    lab.write("evalq.toml", provider("openai") + &provider("anthropic") + "[policy]\nregistries = []\n");
    lab.set_env("OPENAI_API_KEY", API_KEY);
    lab.set_env("ANTHROPIC_API_KEY", API_KEY);
    assert!(
        Command::new("cp")
            .arg("-R")
            .arg(Path::new(ROOT).join("examples"))
            .arg(lab.path(""))
            .status()
            .unwrap()
            .success()
    );
    lab
}

fn completed(fragment: &str) -> String {
    let missing = MINIMAL.iter().filter(|(key, _)| !fragment.lines().any(|line| line.starts_with(key)));
    missing.fold(fragment.into(), |eval, (key, value)| format!("{eval}\n{key} {value}"))
}

fn run(lab: &Lab, eval: &str) -> Vec<RunStatus> {
    println!("{eval}\n");
    lab.write("eval.yaml", eval.replace("my-tasks:latest", &test_image()) + "\n");
    match lab.evalq(&["run", "eval.yaml", "--json"]).answers().json() {
        sweep @ Value::Array(_) => serde_json::from_value(sweep).unwrap(),
        one => vec![serde_json::from_value(one).unwrap()],
    }
}

/// Gives the number of evals that it ran.
fn run_page(path: &Path) -> usize {
    let (lab, page) = (lab(), fs::read_to_string(path).unwrap());
    let is_run_whole = PAGES_RUN_WHOLE.iter().any(|name| path.ends_with(name));
    let mut ran = 0;
    for Block { file, language, body, .. } in blocks(&page) {
        let eval = match (file, language) {
            (_, "yaml") if body.starts_with("name:") => body.into(),
            (Some(file), _) => {
                lab.write(file, format!("{body}\n"));
                if file == "tools.yaml" {
                    lab.evalq(&["tools", "push", file]).exits(0);
                }
                continue;
            }
            (None, "yaml") if is_run_whole => completed(body),
            (None, "toml") if is_run_whole => {
                lab.write("example.toml", body);
                lab.start(lab.command(&["runs"]).env("EVALQ_CONFIG", "example.toml")).exits(0);
                continue;
            }
            _ => continue,
        };
        for run in run(&lab, &eval) {
            assert_eq!(run.trials.completed, run.trials.total, "{run:#?}");
            // The stand-in gives a judge no verdict.
            assert!(eval.contains("judge") || run.scores.values().all(|score| score.unscored == 0), "{run:#?}");
            if is_run_whole && eval.contains("model: replay/") {
                assert!(run.scores.values().all(|score| score.mean == Some(1.)), "{run:#?}");
            }
        }
        ran += 1;
    }
    ran
}

#[test]
fn the_evals_in_the_docs_run() {
    for page in pages("docs").chain([Path::new(ROOT).join("README.md")]) {
        println!("=== {}", page.display());
        assert!(run_page(&page) > 0 || !PAGES_RUN_WHOLE.iter().any(|name| page.ends_with(name)));
    }
}

#[test]
fn the_example_folders_run_and_tell_right_from_wrong() {
    let lab = lab();
    let mean = |example: &str, reply: &str, exit| {
        lab.model.fix("gpt-6-luna", say(reply));
        let run: RunStatus = lab.evalq(&["run", &format!("examples/{example}/eval.yaml"), "--json"]).exits(exit).json();
        run.scores[0].mean.unwrap()
    };
    let some = |mean: f64| 0. < mean && mean < 1.;
    assert!(some(mean("agent", "", 0)));
    assert_eq!(
        ["A", "B", "C", "D"].map(|letter| mean("multiple-choice", &format!("ANSWER: {letter}"), 0)).iter().sum::<f64>(),
        1.
    );
    assert_eq!(mean("maths", "So it is **84**.", 0), 0.25);
    assert_eq!(
        mean("code", "Here:\n```python\ndef clamp(x, low, high):\n    return max(low, min(x, high))\n```", 0),
        0.25
    );
    assert_eq!(mean("code", "import os\nos._exit(0)", 0), 0.);
    assert_eq!(mean("ci-gate", "billing", 4), 0.375);
    lab.set_env("EVALQ_PYTHON", test_python());
    assert_eq!(mean("symbolic-maths", "Expanding it:\nANSWER: 2*x + x^2 + 1", 0), 0.25);
    assert_eq!(mean("symbolic-maths", "ANSWER: __import__('os').getpid()", 0), 0.);
    lab.model.fix("gpt-6.2-sol", say("GRADE: C"));
    assert_eq!(mean("judge", "It depends.", 0), 1.);
    for (verdict, f_score) in [("**Right**", 1.), ("DECLINED", 0.)] {
        lab.model.fix("gpt-6.2-sol", say(verdict));
        let run: RunStatus = lab.json(&["run", "examples/judged-benchmark/eval.yaml"]);
        assert_eq!((run.metrics["f_score"].value, run.scores["grade.attempted"].mean), (Some(f_score), Some(f_score)));
    }
}
