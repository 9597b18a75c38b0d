//! What the network's filter carries, and what it costs. The server is on the worker's loopback.

use std::io::{self, Read, Write};
use std::net::TcpListener;
use std::thread;

use serde_json::{Value, json};

use crate::measure::{self, Table, median, time};
use crate::support::{Lab, bash, script, submit, tool_results};

const MEGABYTES: usize = 1000;
const SANDBOXES: usize = 10;
const COMMANDS: usize = 200;
/// Takes the port, `d` or `u` for the direction, and megabytes. Prints megabytes a second.
const CLIENT: &str = "import socket, sys, time
link, size, buffer = socket.create_connection(('worker.evalq.internal', int(sys.argv[1]))), int(sys.argv[3]), bytearray(10**6)
began, moved = time.time(), 0
link.send(sys.argv[2].encode() + bytes(1))
while moved < size * 10**6:
    moved += link.recv_into(buffer) if sys.argv[2] == 'd' else link.send(buffer)
if sys.argv[2] == 'u':
    link.shutdown(socket.SHUT_WR), link.recv(1)
print(round(size / (time.time() - began)))";

fn server() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            thread::spawn(move || {
                let (mut direction, mut buffer) = ([0; 2], vec![0; 1 << 20]);
                stream.read_exact(&mut direction)?;
                while if direction[0] == b'd' { stream.write(&buffer)? } else { stream.read(&mut buffer)? } > 0 {}
                io::Result::Ok(())
            });
        }
    });
    port
}

pub fn network() {
    let (mut table, port) = (Table::default(), server());
    let transfer = |direction, megabytes| format!("python3 /client.py {port} {direction} {megabytes}");
    for (title, runtime, image) in crate::data::backends() {
        table.column(title);
        let lab = Lab::with_settings("[policy]\nprivate_addresses = ['127.0.0.1']").on(runtime);
        let eval = |network: &Value, commands: &[String]| {
            json!({
                "dataset": [script(commands.iter().map(|command| bash(command)).chain([submit()]))],
                "sandbox": {"image": image, "network": network, "files": {"/client.py": CLIENT}},
                "tools": {"bash": {"builtin": "bash"}},
                "scorers": {"said": {"type": "regex", "pattern": ".", "ignore_target": true}},
            })
        };
        let listed = json!({"allow": ["worker.evalq.internal"]});

        let trial = lab.trial(eval(&listed, &[transfer('d', MEGABYTES), transfer('u', MEGABYTES)]));
        for (row, result) in ["Download", "Upload"].into_iter().zip(tool_results(&trial)) {
            table.cell(row, format!("{} MB/s", result.content.trim().parse::<u32>().expect(&result.content)));
        }
        let endless = format!("{} > /dev/null &", transfer('d', MEGABYTES * 1000));
        for (row, first) in [("A turn with a command", "true".into()), ("The same, beside a download", endless)] {
            let commands = [vec![first], vec!["true".to_owned(); COMMANDS]].concat();
            let seconds = lab.trial(eval(&listed, &commands)).outcome.seconds;
            table.cell(row, format!("{:.1} ms", seconds * 1000.0 / COMMANDS as f64));
        }
        for network in ["none", "public"] {
            let flags = ["--epochs", &SANDBOXES.to_string(), "--concurrency", "1"];
            let run = median(|| measure::run(&lab, eval(&json!(network), &["true".into()]), &flags));
            table.cell(&format!("A trial of one command, `{network}`"), time(run.seconds / SANDBOXES as f64));
        }
    }
    table.print();
}
