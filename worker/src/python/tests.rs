//! Pools of real Python processes.

use std::time::Duration;

use futures::future::join_all;
use serde_json::{Value, json};

use super::*;
use crate::{TestTrial, TrialError};

const HOST: &str = r#"
import asyncio, os
from evalq._host import rpc

async def setup(params, call):
    print("noise")

async def run(code, call):
    names = {"asyncio": asyncio, "os": os, "rpc": rpc, "call": call, "kept": kept}
    exec("async def body():\n" + "".join(f" {line}\n" for line in code.splitlines()), names)
    return await names["body"]()

kept = []

def main():
    rpc.serve({"setup": setup, "run": run})
"#;
const ASK: &str = "await call('ask', {'role': 'judge', 'messages': [{'role': 'user', 'content': 'Well?'}]})";

async fn pool(size: usize) -> Pool {
    let package = Package::unpack().unwrap();
    std::fs::write(package.folder().join("test_host.py"), HOST).unwrap();
    let executable = Interpreter::find().await.unwrap().executable;
    Pool::new(Unconfined { executable, package, module: "test_host", variables: Vec::new() }, &())
        .unwrap()
        .with_size(size)
}

async fn run(pool: &Pool, code: &str) -> Result<Value, Failure> {
    pool.request(Request::new("run", &code), Access::None).await
}

#[tokio::test]
async fn an_exception_comes_with_its_traceback_and_the_host_stays() {
    let pool = pool(1).await;
    let first = run(&pool, "print('{}')\nos.system('echo more')\nreturn os.getpid()").await.unwrap();
    let error = run(&pool, "return 1 / 0").await.unwrap_err().to_string();
    assert!(
        error.starts_with("ZeroDivisionError: division by zero\nTraceback") && error.contains("in body"),
        "{error}"
    );
    for code in ["raise SystemExit(3)", "return float('nan')", "return object()"] {
        assert!(matches!(run(&pool, code).await, Err(Failure::Raised { .. })), "{code}");
    }
    assert_eq!(run(&pool, "return 'é\\ud800' * 100000").await.unwrap(), "é?".repeat(100_000));
    assert_eq!(run(&pool, "return os.getpid()").await.unwrap(), first);
}

#[tokio::test]
async fn callbacks_reach_the_trial_and_only_a_solver_may_change_it() {
    let (pool, mut trial) = (pool(1).await, TestTrial::new("Hello", "").reply("one").reply("two").start());
    let code = format!("await call('generate', {{'tools': []}})\nreturn ({ASK})['content']");
    assert_eq!(pool.request::<String>(Request::new("run", &code), &mut trial).await.unwrap(), "two");
    assert_eq!((trial.state().messages.len(), trial.state().output.as_str()), (2, "one"));
    let refused = pool.request::<Value>(Request::new("run", &code), &trial).await.unwrap_err();
    assert!(refused.to_string().starts_with("ValueError: only a solver"), "{refused}");
}

#[tokio::test]
async fn a_failed_callback_holds_though_the_code_catches_it() {
    let (pool, trial) = (pool(1).await, TestTrial::new("Hello", "").start());
    let code = format!("try: {ASK}\nexcept Exception: return 0");
    let failure = pool.request::<Value>(Request::new("run", &code), &trial).await;
    assert!(matches!(failure, Err(Failure::Trial(TrialError::Model(_)))), "{failure:?}");
}

#[tokio::test]
async fn only_the_culprit_pays_for_a_lost_host_and_no_callback_is_made_twice() {
    for (culprit, expected) in [("os._exit(7)", "exit status: 7"), ("while True: pass", "timed out after 1 s")] {
        // The trial has one reply, so a second call would fail.
        let (pool, trial) = (pool(1).await, TestTrial::new("Hello", "").reply("once").start());
        // The first host has both requests. In any other, the neighbour does not wait.
        let first = run(&pool, "return os.getpid()").await.unwrap();
        let neighbour = format!(
            "reply = {ASK}\nkept.append(1)\nif os.getpid() == {first}: await asyncio.Event().wait()\nreturn reply['content']"
        );
        let culprit = format!("while os.getpid() == {first} and not kept: await asyncio.sleep(0.001)\n{culprit}");
        let limited = Request { timeout: Some(Duration::from_secs(1)), ..Request::new("run", &culprit) };
        // The culprit's timer may wake it during the neighbour's turn. The neighbour's timeout then ends the host.
        let neighbour = Request { timeout: Some(Duration::from_secs(5)), ..Request::new("run", &neighbour) };
        let (neighbour, culprit) =
            tokio::join!(pool.request::<String>(neighbour, &trial), pool.request::<Value>(limited, Access::None));
        assert_eq!(neighbour.unwrap(), "once");
        assert!(culprit.as_ref().unwrap_err().to_string().contains(expected), "{culprit:?}");
    }
}

#[tokio::test]
async fn a_host_that_leaks_is_replaced() {
    let (pool, mut hosts) = (pool(1).await, Vec::new());
    for _ in 0..7 {
        hosts.push(run(&pool, "kept.append(b'x' * (130 << 20))\nreturn os.getpid()").await.unwrap());
    }
    hosts.dedup();
    assert_eq!(hosts.len(), 2);
}

#[tokio::test]
async fn requests_spread_over_the_hosts_and_wait_side_by_side() {
    let pool = pool(2).await;
    let folder = tempfile::tempdir().unwrap();
    // No request ends until all have begun.
    let code = &format!(
        "import tempfile\ntempfile.mkdtemp(dir={0:?})\nwhile len(os.listdir({0:?})) < 40: await asyncio.sleep(0.01)\n\
         return os.getpid()",
        folder.path()
    );
    let mut hosts =
        Vec::from_iter(join_all((0..40).map(|_| run(&pool, code))).await.into_iter().map(|it| it.unwrap().as_u64()));
    hosts.sort_unstable();
    hosts.dedup();
    assert_eq!(hosts.len(), 2);
}

#[tokio::test]
async fn an_interpreter_says_how_its_packages_differ() {
    let mut interpreter = Interpreter::find().await.unwrap();
    interpreter.packages = serde_json::from_value(json!({"a": "1", "b": "2"})).unwrap();
    assert_eq!(interpreter.differences(&interpreter.packages), None);
    let why = interpreter.differences(&serde_json::from_value(json!({"a": "1", "b": "3", "c": "4"})).unwrap()).unwrap();
    assert!(why.ends_with("has b 2 in place of 3, no c 4"), "{why}");
}
