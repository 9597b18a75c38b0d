//! The queue.

use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use evalq_backends::queue::{MemoryQueue, Pointer, Queue, RabbitQueue, Subscription};
use evalq_core::flow::Flow;
use evalq_core::lane::Lane;
use evalq_core::trial::RunId;
use futures::FutureExt;

use crate::{TIMEOUT, service_url, unique_name};

async fn memory() -> impl Queue {
    MemoryQueue::default()
}

async fn rabbitmq() -> impl Queue {
    RabbitQueue::new(&service_url("AMQP_URL"), &unique_name()).unwrap()
}

suite!(
    [memory, rabbitmq],
    [
        pointers_arrive_in_order_with_their_trace,
        flows_are_apart_however_long_their_names,
        what_was_not_taken_goes_to_the_next_subscriber,
        two_subscribers_get_each_pointer_once,
        a_cancelled_wait_loses_nothing,
    ]
);

fn flow_in(lane: String) -> Flow {
    Flow::new(Lane(lane), String::new(), 0, Default::default())
}

fn flow() -> Flow {
    flow_in("docker+provider:mock".into())
}

fn pointers(trials: Range<i64>) -> Vec<Pointer> {
    let traceparent = |trial| (trial % 2 == 0).then(|| format!("00-{trial:032x}-00000000000000aa-01").into());
    trials.map(|trial| Pointer { run: RunId("0123456789ab".into()), trial, traceparent: traceparent(trial) }).collect()
}

async fn take(subscription: &mut dyn Subscription, count: usize) -> Vec<Pointer> {
    let mut taken = Vec::new();
    while taken.len() < count {
        subscription.ready().await.unwrap();
        taken.extend(subscription.take(count - taken.len()).await.unwrap());
    }
    taken
}

/// A broker counts a message some time after it was sent.
async fn until_depth(queue: &impl Queue, flow: &Flow, depth: usize) {
    while queue.depth(flow).await.unwrap() != depth {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

async fn pointers_arrive_in_order_with_their_trace(queue: impl Queue) {
    queue.publish(&flow(), &pointers(0..1000)).await.unwrap();
    let mut subscription = queue.subscribe(&flow(), 64).await.unwrap();
    assert_eq!(take(&mut *subscription, 1000).await, pointers(0..1000));
    assert_eq!(subscription.take(1).await.unwrap(), []);
}

async fn flows_are_apart_however_long_their_names(queue: impl Queue) {
    let flows = [String::new(), "x".repeat(300) + "a", "x".repeat(300) + "b"].map(flow_in);
    for (count, flow) in (1..).zip(&flows) {
        queue.publish(flow, &pointers(0..count)).await.unwrap();
        until_depth(&queue, flow, count as usize).await;
    }
    queue.purge(&flows[1]).await.unwrap();
    for (flow, depth) in flows.iter().zip([1, 0, 3]) {
        assert_eq!(queue.depth(flow).await.unwrap(), depth);
    }
}

async fn what_was_not_taken_goes_to_the_next_subscriber(queue: impl Queue) {
    queue.publish(&flow(), &pointers(0..10)).await.unwrap();
    let mut first = queue.subscribe(&flow(), 8).await.unwrap();
    assert_eq!(take(&mut *first, 3).await, pointers(0..3));
    drop(first);
    until_depth(&queue, &flow(), 7).await;
    assert_eq!(take(&mut *queue.subscribe(&flow(), 8).await.unwrap(), 7).await, pointers(3..10));
}

async fn two_subscribers_get_each_pointer_once(queue: impl Queue) {
    let (flow, mut taken) = (flow(), Vec::new());
    let (mut first, mut second) = (queue.subscribe(&flow, 4).await.unwrap(), queue.subscribe(&flow, 4).await.unwrap());
    queue.publish(&flow, &pointers(0..100)).await.unwrap();
    while taken.len() < 100 {
        tokio::select! {
            _ = first.ready() => taken.extend(first.take(3).await.unwrap()),
            _ = second.ready() => taken.extend(second.take(3).await.unwrap()),
        }
    }
    taken.sort_by_key(|pointer| pointer.trial);
    assert_eq!(taken, pointers(0..100));
}

async fn a_cancelled_wait_loses_nothing(queue: impl Queue) {
    let mut subscription = queue.subscribe(&flow(), 1).await.unwrap();
    assert!(subscription.ready().now_or_never().is_none());
    queue.publish(&flow(), &pointers(0..1)).await.unwrap();
    subscription.ready().await.unwrap();
    assert_eq!(take(&mut *subscription, 1).await, pointers(0..1));
}

#[tokio::test]
async fn a_broker_with_an_alarm_is_waited_for_on_one_connection() {
    let folder = tempfile::tempdir().unwrap();
    // The broker stops when the script's stdin closes.
    let mut holder = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/services"))
        .args(["hold", "rabbitmq"])
        .env("EVALQ_SERVICES_DIR", folder.keep())
        .env("RABBITMQ_SERVER_START_ARGS", "-rabbit vm_memory_high_watermark 0.0")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .process_group(0)
        .spawn()
        .unwrap();
    let export = BufReader::new(holder.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let queue = RabbitQueue::new(export.split_once('=').unwrap().1, &unique_name()).unwrap();

    let refused = async { while queue.publish(&flow(), &pointers(0..1)).await.is_ok() {} };
    tokio::time::timeout(TIMEOUT, refused).await.unwrap();
    // A new connection would not be blocked before it published.
    assert!(queue.depth(&flow()).await.unwrap_err().to_string().contains("alarm"));
    holder.wait().unwrap();
}
