//! What the model proxy adds to the time before a call's first byte.

use serde_json::json;

use crate::measure::{self, Table};
use crate::support::{Lab, tool_results};

/// Prints the median milliseconds from sending a request to the first byte of the response's body. Its arguments are the
/// base URL, the path, and the size of the system prompt.
const CLIENT: &str = r#"
import http.client, json, statistics, sys, time
connection, times = http.client.HTTPConnection(sys.argv[1].split("/")[2]), []
system = {"role": "system", "content": "A line of the prompt.\n" * (int(sys.argv[3]) // 22)}
for n in range(300):
    history, limit = ("input", "max_output_tokens") if "responses" in sys.argv[2] else ("messages", "max_tokens")
    body = json.dumps({"model": "m", "stream": True, limit: 99, history: [system, {"role": "user", "content": str(n)}]}).encode()
    began = time.perf_counter()
    connection.request("POST", sys.argv[2], body)
    response = connection.getresponse()
    response.read(1)
    times.append(time.perf_counter() - began)
    assert b"42" in response.read()
print(statistics.median(times) * 1000)
"#;
const CHAT: &str = "/v1/chat/completions";

pub fn proxy() {
    let (lab, mut table) = (Lab::new(), Table::default());
    for (title, runtime, image) in crate::data::backends() {
        lab.set_env("EVALQ_SANDBOX_RUNTIME", runtime);
        let sandbox = json!({"image": image});
        table.column(title);
        for bytes in [1000, 50_000] {
            let arguments = ["-c", CLIENT, &lab.model.base_url(), CHAT, &bytes.to_string()];
            let direct: f64 = measure::process(std::process::Command::new("python3").args(arguments)).json();
            for (how, path) in
                [("as it is", CHAT), ("from Messages", "/v1/messages"), ("from Responses", "/v1/responses")]
            {
                let trial = lab.trial(json!({
                    "dataset": [{"input": CLIENT, "target": "42"}],
                    "sandbox": sandbox,
                    "agent": {"run": format!("python3 - $OPENAI_BASE_URL {path} {bytes}")},
                    "limits": {"turns": 300},
                    "scorers": {"correct": {"type": "numeric"}},
                }));
                let proxied: f64 = tool_results(&trial)[0].content.trim().parse().unwrap();
                let row = format!("Added to the first byte of a {} KB request, {how}", bytes / 1000);
                table.cell(&row, format!("{:.2} ms", proxied - direct));
            }
        }
    }
    table.print();
}
