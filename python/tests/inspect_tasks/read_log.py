"""Prints what Inspect itself reads in a log."""

import json
import sys

from inspect_ai.log import read_eval_log

log = read_eval_log(sys.argv[1])
metrics = {f"{s.name}/{s.reducer}/{name}": m.value for s in log.results.scores for name, m in s.metrics.items()}
read = {
    "task_args": log.eval.task_args,
    "steps": [step.solver for step in log.plan.steps],
    "metrics": metrics,
    "reductions": len(log.reductions),
    "tokens": {model: usage.input_tokens for model, usage in log.stats.model_usage.items()},
    "choices": [[sample.id, sample.scores["choice"].value] for sample in log.samples if sample.epoch == 1],
    "calls": [event.role for event in log.samples[0].events if event.event == "model"],
}
print(json.dumps(read))
