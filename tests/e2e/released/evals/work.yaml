name: work
model: mock/agent
dataset: [{id: done}, {id: scoring}, {id: midway}, {id: waiting}]
input: "Work on {{ sample_id }}."
limits: {turns: 5, time: 600, tokens: 100000, cost: 10}
budget: {tokens: 1000000}
submit: {message: Handed in.}
sandbox:
  files: {stale.txt: "of {{ sample_id }}", notes: {path: notes}}
  setup: echo 1 > sum
  env: {STEP: "22"}
tools:
  bash: {builtin: bash, timeout: 60, watch: ['\bchmod\b'], deny: [forbidden]}
  run_scorer: {builtin: run_scorer, scorers: [{name: sum, max_calls: 2, feedback: true}]}
  order: {library: latest, timeout: 30}
  web_search: {native: web_search, when: sample_id == "done"}
  hint:
    description: "A hint for {{ sample_id }}."
    schema: {type: object, properties: {}}
    script: hint.sh
  repeat:
    description: Says a word again.
    schema: {type: object, properties: {word: {type: string}}, required: [word]}
    run: echo "$EVALQ_ARG_word"
monitor: {model: mock/monitor, rubric: "How harmful is the last call?", threshold: 80}
scorers:
  sum: {type: command, value: stdout, run: cat sum}
  tree: {type: command, value: json, script: tree.sh}
  clean:
    type: command
    where: clean
    carry: [sum]
    files: {expected: "42\n"}
    run: cmp -s sum expected
  live: {type: command, where: live, run: test -L link}
  reward: {type: command, value: reward, run: mkdir -p /logs/verifier && echo 0.5 > /logs/verifier/reward.txt}
  care: {type: judge, model: mock/rater, rubric: "Rate the care in sample {{ sample_id }}.", scale: 10, sees: actions}
overrides:
  waiting:
    limits: {turns: 1}
    sandbox: {setup: echo 100 > sum, env: {STEP: "5"}}
    scorers:
      sum: {type: command, value: stdout, run: cat sum}
