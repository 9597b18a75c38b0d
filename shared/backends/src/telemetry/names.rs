//! Every attribute name, and the metric names that are not evalq's own.
//!
//! They follow OpenTelemetry's semantic conventions 1.41. The GenAI and messaging ones are not yet stable, so they are
//! spelled out here and change only when we choose.

pub const SCOPE: &str = "evalq";

pub const SERVICE_NAME: &str = "service.name";
pub const SERVICE_VERSION: &str = "service.version";
pub const SERVICE_INSTANCE: &str = "service.instance.id";
pub const ERROR_TYPE: &str = "error.type";

pub const OPERATION: &str = "gen_ai.operation.name";
pub const PROVIDER: &str = "gen_ai.provider.name";
pub const MODEL: &str = "gen_ai.request.model";
pub const FINISH_REASONS: &str = "gen_ai.response.finish_reasons";
pub const INPUT_TOKENS: &str = "gen_ai.usage.input_tokens";
pub const OUTPUT_TOKENS: &str = "gen_ai.usage.output_tokens";
pub const CACHE_READ_TOKENS: &str = "gen_ai.usage.cache_read.input_tokens";
pub const CACHE_WRITE_TOKENS: &str = "gen_ai.usage.cache_creation.input_tokens";
pub const INPUT_MESSAGES: &str = "gen_ai.input.messages";
pub const OUTPUT_MESSAGES: &str = "gen_ai.output.messages";
pub const TOKEN_TYPE: &str = "gen_ai.token.type";
pub const TOOL_NAME: &str = "gen_ai.tool.name";
pub const TOOL_CALL_ID: &str = "gen_ai.tool.call.id";
pub const EVALUATION_EVENT: &str = "gen_ai.evaluation.result";
pub const EVALUATION_NAME: &str = "gen_ai.evaluation.name";
pub const EVALUATION_VALUE: &str = "gen_ai.evaluation.score.value";
pub const EVALUATION_LABEL: &str = "gen_ai.evaluation.score.label";
pub const EVALUATION_EXPLANATION: &str = "gen_ai.evaluation.explanation";
pub const MODEL_DURATION_METRIC: &str = "gen_ai.client.operation.duration";
pub const TOKEN_USAGE_METRIC: &str = "gen_ai.client.token.usage";

pub const MESSAGING_SYSTEM: &str = "messaging.system";
pub const MESSAGING_OPERATION: &str = "messaging.operation.name";
pub const MESSAGING_OPERATION_TYPE: &str = "messaging.operation.type";
pub const DESTINATION: &str = "messaging.destination.name";
pub const BATCH_SIZE: &str = "messaging.batch.message_count";
pub const SENT_METRIC: &str = "messaging.client.sent.messages";
pub const CONSUMED_METRIC: &str = "messaging.client.consumed.messages";

// On spans only: as labels, these would make a new series for every run.
pub const RUN_ID: &str = "evalq.run.id";
pub const RUN_NAME: &str = "evalq.run.name";
pub const SAMPLE_ID: &str = "evalq.sample.id";
pub const EPOCH: &str = "evalq.epoch";
pub const ATTEMPT: &str = "evalq.attempt";
pub const TRIAL_ENDED_BY: &str = "evalq.ended_by";
pub const SANDBOX_KIND: &str = "evalq.sandbox.kind";
pub const SCORER: &str = "evalq.scorer";
pub const COST: &str = "evalq.cost";

// Labels of evalq's own metrics.
pub const LANE: &str = "lane";
pub const STATE: &str = "state";
pub const ENDED_BY: &str = "ended_by";
pub const KIND: &str = "kind";
pub const OUTCOME: &str = "outcome";
