//! Counters for a fleet. Each operation is one Lua script, so it is atomic, and uses Redis's own clock.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use redis::aio::{ConnectionManager, ConnectionManagerConfig};
use redis::{Client, FromRedisValue, RedisError, Script, ScriptInvocation};

use super::{BURST, Booked, Booking, Counters, LONGEST_BOOKING, PACE_LIFETIME, Queued, RateLimiter, SLACK, Spend};
use crate::retry::{Outage, retry_outages};
use crate::telemetry::metrics;

static BOOK: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local cost, burst = tonumber(ARGV[1]), tonumber(ARGV[2])
         local clock = redis.call('TIME')
         local now = clock[1] + clock[2] / 1e6
         local start = math.max(now, tonumber(redis.call('GET', KEYS[1]) or 0))
         local refilled_at = math.max(now, start + cost)
         redis.call('SET', KEYS[1], string.format('%.6f', refilled_at), 'EX', math.ceil(refilled_at - now) + 1)
         if cost < 0 then return 0 end
         return math.max(0, math.floor((start - now + math.min(cost, burst) - burst) * 1e6))",
    )
});

static PACE: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local amount, unused, at_most, factor, first_rate, slack, longest, lifetime = unpack(ARGV)
         local clock = redis.call('TIME')
         local now = clock[1] + clock[2] / 1e6
         local pace = redis.call('HMGET', KEYS[1], 'rate', 'total', 'next')
         local rate = math.max(math.min(pace[1] or first_rate, at_most) * factor, amount / longest)
         local start, total = math.max(tonumber(pace[3] or now), now - slack), (pace[2] or 0) - unused
         local after = start + amount / rate
         local function text(number) return string.format('%.17g', number) end
         redis.call('HSET', KEYS[1], 'rate', text(rate), 'total', text(total + amount), 'next', text(after))
         redis.call('EXPIRE', KEYS[1], math.ceil(after - now + lifetime))
         return {math.max(0, math.floor((start - now) * 1e6)), text(rate), text(total)}",
    )
});

/// The hash has, for the requests that were sent in each second, when the last reply to one of them began.
static QUEUE: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local waited, is_answered, period = tonumber(ARGV[1]), ARGV[2] == '1', tonumber(ARGV[3])
         local clock = redis.call('TIME')
         local now = clock[1] + clock[2] / 1e6
         local sent, has_moved, replies = math.floor(now - waited), 0, redis.call('HGETALL', KEYS[1])
         for at = 1, #replies, 2 do
           if now - replies[at + 1] > period then redis.call('HDEL', KEYS[1], replies[at])
           elseif tonumber(replies[at]) <= sent + 1 then has_moved = 1 end
         end
         if is_answered then
           redis.call('HSET', KEYS[1], string.format('%d', sent), string.format('%.3f', now))
           redis.call('EXPIRE', KEYS[1], math.ceil(period) + 1)
         end
         return has_moved",
    )
});

static RESERVE: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local call, limit = ARGV[1], tonumber(ARGV[2])
         for earlier = 3, #ARGV do redis.call('SADD', KEYS[1], ARGV[earlier]) end
         if redis.call('SCARD', KEYS[1]) < limit then redis.call('SADD', KEYS[1], call) end
         redis.call('EXPIRE', KEYS[1], 3600)
         return redis.call('SISMEMBER', KEYS[1], call) == 1 and redis.call('SCARD', KEYS[1])",
    )
});

/// The hash has two fields for each meter: `t<meter>` for tokens and `c<meter>` for cost.
static SPEND: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "if ARGV[1] == '0' and redis.call('EXISTS', KEYS[1]) == 0 then return false end
         redis.call('HSETNX', KEYS[1], 't', 0)
         for at = 2, #ARGV, 2 do
           if tonumber(ARGV[at + 1]) > tonumber(redis.call('HGET', KEYS[1], ARGV[at]) or 0) then
             redis.call('HSET', KEYS[1], ARGV[at], ARGV[at + 1])
           end
         end
         redis.call('EXPIRE', KEYS[1], 86400)
         local sums, fields = {t = 0, c = 0}, redis.call('HGETALL', KEYS[1])
         for at = 1, #fields, 2 do
           local unit = string.sub(fields[at], 1, 1)
           sums[unit] = sums[unit] + tonumber(fields[at + 1])
         end
         return {string.format('%.0f', sums.t), string.format('%.17g', sums.c)}",
    )
});

pub struct RedisCounters {
    client: Client,
    connection: Mutex<Arc<ConnectionManager>>,
    deployment: String,
}

fn connect(client: &Client) -> Result<Arc<ConnectionManager>, RedisError> {
    let timeout = Some(Duration::from_secs(5));
    let config = ConnectionManagerConfig::new()
        .set_response_timeout(timeout)
        .set_connection_timeout(timeout)
        .set_number_of_retries(0);
    ConnectionManager::new_lazy_with_config(client.clone(), config).map(Arc::new)
}

impl RedisCounters {
    /// Connects on first use.
    pub fn new(url: &str, deployment: &str) -> Result<Self, RedisError> {
        let client = Client::open(url)?;
        Ok(Self { connection: Mutex::new(connect(&client)?), client, deployment: deployment.into() })
    }

    /// Tries once, whereas the counters wait for Redis.
    pub async fn ping(&self) -> Result<(), RedisError> {
        self.try_once(self.prepare(&BOOK, "rate", "ping").arg(0).arg(0)).await
    }

    fn prepare(&self, script: &'static Script, kind: &str, name: &str) -> ScriptInvocation<'static> {
        script.key(format!("evalq:{}:{kind}:{name}", self.deployment))
    }

    async fn run<T: FromRedisValue>(&self, script: &ScriptInvocation<'_>) -> T {
        metrics::counter_call();
        loop {
            if let Ok(answer) = retry_outages("Redis", || self.try_once(script)).await {
                return answer;
            }
        }
    }

    async fn try_once<T: FromRedisValue>(&self, script: &ScriptInvocation<'_>) -> Result<T, RedisError> {
        let used = self.connection.lock().clone();
        let answer = script.invoke_async(&mut ConnectionManager::clone(&used)).await;
        // The manager replaces a connection that closes, but not one that falls silent or leads to a demoted primary.
        if answer.is_err() {
            let mut current = self.connection.lock();
            if Arc::ptr_eq(&current, &used) {
                *current = connect(&self.client)?;
            }
        }
        answer
    }
}

impl Outage for RedisError {
    /// Every error is retried, even a wrong password: it must not fail a trial, and no limit may be skipped.
    fn is_outage(&self) -> bool {
        true
    }
}

#[async_trait]
impl RateLimiter for RedisCounters {
    async fn book(&self, bucket: &str, amount: f64, per_minute: f64) -> Duration {
        let mut script = self.prepare(&BOOK, "rate", bucket);
        script.arg((amount * 60.0 / per_minute).min(1e6)).arg(BURST.as_secs_f64());
        Duration::from_micros(self.run(&script).await)
    }

    async fn pace(&self, name: &str, Booking { amount, unused, at_most, factor, first_rate }: Booking) -> Booked {
        let mut script = self.prepare(&PACE, "pace", name);
        script.arg(&[amount, unused, at_most, factor, first_rate]);
        script.arg(&[SLACK, LONGEST_BOOKING, PACE_LIFETIME].map(|time| time.as_secs_f64()));
        let (wait, rate, total) = self.run(&script).await;
        Booked { wait: Duration::from_micros(wait), rate, total }
    }

    async fn queue_has_moved(&self, server: &str, request: Queued, period: Duration) -> bool {
        let mut script = self.prepare(&QUEUE, "queue", server);
        script.arg(request.waited.as_secs_f64()).arg(u8::from(request.is_answered)).arg(period.as_secs_f64().min(1e6));
        self.run(&script).await
    }
}

#[async_trait]
impl Counters for RedisCounters {
    async fn reserve(&self, counter: &str, call: &str, limit: u32, earlier: &[&str]) -> Option<u32> {
        let mut script = self.prepare(&RESERVE, "calls", counter);
        script.arg(call).arg(limit).arg(earlier);
        self.run(&script).await
    }

    async fn spend(&self, run: &str, readings: &[(String, Spend)], complete: bool) -> Option<Spend> {
        let mut script = self.prepare(&SPEND, "spend", run);
        script.arg(u8::from(complete));
        for (meter, reading) in readings {
            script.arg(format!("t{meter}")).arg(reading.tokens).arg(format!("c{meter}")).arg(reading.cost);
        }
        self.run::<Option<(u64, f64)>>(&script).await.map(|(tokens, cost)| Spend { tokens, cost })
    }
}
