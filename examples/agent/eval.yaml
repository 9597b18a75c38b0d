# An agent mends a small shell program, and may check its work twice against a test that it cannot see.
name: mend-the-program

# `replay` is not a model. It plays back the turns written in each row's `replay` column, one of which gets it wrong.
# The commands and the scoring are real. For a real model: --model openai/gpt-6-luna
model: replay/recorded

dataset: tasks.jsonl
input: "/workspace/program.sh should {{ row.task }}, but it has a bug. Mend it."

sandbox:
  files:
    /workspace/program.sh: "{{ row.program }}"

tools:
  bash: {builtin: bash, timeout: 30}
  run_scorer:
    builtin: run_scorer
    scorers: [{name: tests, description: Runs the hidden test, max_calls: 2}]

limits: {turns: 20, time: 300}

scorers:
  tests:
    type: command
    where: clean
    carry: [/workspace/program.sh]
    stdin: "{{ row.test_input }}"
    env: {EXPECTED: "{{ target }}"}
    run: test "$(env -i PATH="$PATH" bash /workspace/program.sh)" = "$EXPECTED"
    timeout: 10
