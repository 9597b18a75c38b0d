//! The queue of a cluster: one durable classic queue for each flow.
//!
//! Messages are transient and unconfirmed, because the dispatcher notices any that are lost. A process either
//! publishes or consumes, so a broker alarm, which blocks publishing connections, holds up no worker.
//!
//! A worker acknowledges a message before it claims the trial, so no broker timeout can affect a long trial.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use evalq_core::flow::Flow;
use evalq_core::trial::RunId;
use futures::{FutureExt, StreamExt};
use lapin::message::Delivery;
use lapin::options::{BasicAckOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::uri::AMQPUri;
use lapin::{BasicProperties, Channel, Connection, ConnectionProperties, Consumer};
use tokio::sync::Mutex;

use super::{Pointer, Queue, QueueError, Subscription};

const TIMEOUT: Duration = Duration::from_secs(10);
const HEARTBEAT_SECONDS: u16 = 10;
/// A queue that nobody has used for an hour is dropped by the broker.
const UNUSED_MILLISECONDS: i32 = 3_600_000;
const TRACEPARENT: &str = "traceparent";

pub struct RabbitQueue {
    uri: AMQPUri,
    deployment: String,
    link: Mutex<Option<Arc<Link>>>,
}

struct Link {
    connection: Connection,
    channel: Channel,
}

impl Link {
    fn unless_blocked(&self) -> Result<(), QueueError> {
        match self.connection.status().blocked() && self.channel.status().connected() {
            true => Err(QueueError::Blocked),
            false => Ok(()),
        }
    }
}

impl RabbitQueue {
    /// Connects on first use, and again after any error.
    pub fn new(url: &str, deployment: &str) -> Result<Self, String> {
        // The parser's own message would repeat the password.
        let mut uri: AMQPUri = url.parse().map_err(|_| "it is not an amqp:// or amqps:// URL")?;
        uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
        Ok(Self { uri, deployment: deployment.into(), link: Mutex::default() })
    }

    /// Reaches the broker, if it can be reached.
    pub async fn ping(&self) -> Result<(), QueueError> {
        self.with_link(async |_| Ok(())).await
    }

    async fn link(&self) -> Result<Arc<Link>, QueueError> {
        let mut slot = self.link.lock().await;
        if let Some(link) = slot.as_ref().filter(|link| link.channel.status().connected()) {
            return Ok(link.clone());
        }
        let properties = ConnectionProperties::default().with_connection_name("evalq".into());
        let connection = Connection::connect_uri(self.uri.clone(), properties).await?;
        let channel = connection.create_channel().await?;
        Ok(slot.insert(Arc::new(Link { connection, channel })).clone())
    }

    async fn with_link<T, F: Future<Output = Result<T, lapin::Error>>>(
        &self,
        work: impl FnOnce(Arc<Link>) -> F,
    ) -> Result<T, QueueError> {
        let attempt = async {
            let link = self.link().await?;
            link.unless_blocked()?;
            Ok(work(link).await?)
        };
        let result = tokio::time::timeout(TIMEOUT, attempt).await.unwrap_or(Err(QueueError::TimedOut));
        if result.is_err() {
            let mut slot = self.link.lock().await;
            // A blocked connection cannot be closed, so replacing it would pile them up on a broker in trouble.
            slot.as_deref().map_or(Ok(()), Link::unless_blocked)?;
            slot.take();
        }
        result
    }

    fn name(&self, flow: &Flow) -> ShortString {
        let prefix = format!("evalq.v2.{}.{}", self.deployment, flow.id());
        // The lane is only for the broker's operator to read.
        ShortString::try_new(format!("{prefix}.{}", flow.lane())).unwrap_or_else(|_| prefix.into())
    }
}

/// Makes the queue if a wiped broker lacks it, and returns its depth.
async fn declare(channel: &Channel, name: ShortString) -> Result<usize, lapin::Error> {
    let mut arguments = FieldTable::default();
    arguments.insert("x-queue-type".into(), AMQPValue::LongString("classic".into()));
    arguments.insert("x-expires".into(), AMQPValue::LongInt(UNUSED_MILLISECONDS));
    let options = QueueDeclareOptions { durable: true, ..Default::default() };
    Ok(channel.queue_declare(name, options, arguments).await?.message_count() as usize)
}

fn encode(pointer: &Pointer) -> (String, BasicProperties) {
    let mut properties = BasicProperties::default();
    if let Some(traceparent) = &pointer.traceparent {
        let mut headers = FieldTable::default();
        headers.insert(TRACEPARENT.into(), AMQPValue::LongString(traceparent.as_ref().into()));
        properties = properties.with_headers(headers);
    }
    (format!("{} {}", pointer.run, pointer.trial), properties)
}

fn decode(delivery: &Delivery) -> Option<Pointer> {
    let (run, trial) = str::from_utf8(&delivery.data).ok()?.split_once(' ')?;
    let header = delivery.properties.headers().as_ref().and_then(|headers| headers.inner().get(TRACEPARENT));
    let traceparent = header.and_then(AMQPValue::as_long_string).map(|text| text.to_string().into());
    Some(Pointer { run: RunId(run.into()), trial: trial.parse().ok()?, traceparent })
}

#[async_trait]
impl Queue for RabbitQueue {
    fn system(&self) -> &'static str {
        "rabbitmq"
    }

    async fn publish(&self, flow: &Flow, pointers: &[Pointer]) -> Result<(), QueueError> {
        let name = self.name(flow);
        self.with_link(|link| async move {
            declare(&link.channel, name.clone()).await?;
            let sends = pointers.iter().map(|pointer| async {
                let (body, properties) = encode(pointer);
                link.channel
                    .basic_publish("".into(), name.clone(), Default::default(), body.as_bytes(), properties)
                    .await
            });
            futures::future::try_join_all(sends).await.map(drop)
        })
        .await
    }

    async fn depth(&self, flow: &Flow) -> Result<usize, QueueError> {
        self.with_link(|link| async move { declare(&link.channel, self.name(flow)).await }).await
    }

    async fn purge(&self, flow: &Flow) -> Result<(), QueueError> {
        self.with_link(|link| async move {
            declare(&link.channel, self.name(flow)).await?;
            link.channel.queue_purge(self.name(flow), Default::default()).await.map(drop)
        })
        .await
    }

    async fn subscribe(&self, flow: &Flow, prefetch: u16) -> Result<Box<dyn Subscription>, QueueError> {
        self.with_link(|link| async move {
            let channel = link.connection.create_channel().await?;
            declare(&channel, self.name(flow)).await?;
            channel.basic_qos(prefetch, Default::default()).await?;
            let consumer = channel.basic_consume(self.name(flow), "".into(), Default::default(), Default::default());
            let subscription = RabbitSubscription { consumer: consumer.await?, channel, held: VecDeque::new(), link };
            Ok(Box::new(subscription) as Box<dyn Subscription>)
        })
        .await
    }
}

struct RabbitSubscription {
    consumer: Consumer,
    channel: Channel,
    held: VecDeque<Delivery>,
    link: Arc<Link>,
}

#[async_trait]
impl Subscription for RabbitSubscription {
    async fn ready(&mut self) -> Result<(), QueueError> {
        if self.held.is_empty() {
            let delivery = self.consumer.next().await.ok_or(QueueError::Unsubscribed)?;
            self.held.push_back(delivery?);
        }
        Ok(())
    }

    async fn take(&mut self, most: usize) -> Result<Vec<Pointer>, QueueError> {
        while let Some(Some(delivery)) = self.consumer.next().now_or_never() {
            self.held.push_back(delivery?);
        }
        let taken: Vec<_> = self.held.drain(..most.min(self.held.len())).collect();
        if let Some(last) = taken.last() {
            last.ack(BasicAckOptions { multiple: true }).await?;
        }
        Ok(taken.iter().filter_map(decode).collect())
    }
}

impl Drop for RabbitSubscription {
    /// Closing the channel is what gives the prefetched messages back.
    fn drop(&mut self) {
        let (channel, consumer, link) = (self.channel.clone(), self.consumer.clone(), self.link.clone());
        tokio::spawn(async move {
            let _ = tokio::time::timeout(TIMEOUT, channel.close(200, "".into())).await;
            drop((consumer, link));
        });
    }
}
