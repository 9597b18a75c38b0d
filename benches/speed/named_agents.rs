//! What a named agent adds to a sandbox's start: Codex's package is mounted, and the same small program runs either way.

use serde_json::{Value, json};

use crate::measure::{self, Table, median, time};
use crate::support::Lab;

const TRIALS: usize = 30;
/// One request, since an agent that makes none has its trial errored.
const PROGRAM: &str = r#"exec 3<>"/dev/tcp/127.0.0.1/${ANTHROPIC_BASE_URL##*:}"
body='{"model": "any", "messages": [{"role": "user", "content": "Hello"}]}'
printf 'POST /v1/chat/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s' ${#body} "$body" >&3; cat <&3"#;

pub fn named_agents() {
    let (mut table, lab) = (Table::default(), Lab::new());
    lab.share_installed_agents();
    let codex = include_str!("../../shared/evalfile/src/agents/codex.yaml");
    let (settings, _) = codex.split_once("\nrun:").unwrap();
    lab.write(".config/evalq/agents/idle.yaml", format!("{settings}\nrun: {}", json!(PROGRAM)));
    for (title, runtime, image) in crate::data::backends() {
        lab.set_env("EVALQ_SANDBOX_RUNTIME", runtime);
        let sandbox = json!({"image": image});
        table.column(title);
        let each = |agent: Value| {
            let rows = vec![json!({"input": "Hello", "target": "42"}); TRIALS];
            let eval =
                json!({"dataset": rows, "sandbox": sandbox, "agent": agent, "scorers": {"ok": {"type": "numeric"}}});
            // The first run may install it.
            assert_eq!(measure::run(&lab, eval.clone(), &["--limit", "1"]).run().scores["ok"].mean, Some(1.));
            median(|| measure::run(&lab, eval.clone(), &["--concurrency", "1"])).seconds / TRIALS as f64
        };
        let (own, named) = (each(json!({"run": PROGRAM})), each(json!("idle")));
        table.cell("A trial with `agent: {run}`", time(own));
        table.cell("A trial with a named agent", time(named));
        table.cell("Added", time(named - own));
    }
    table.print();
}
