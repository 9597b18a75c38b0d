name: starter

# `replay` is not a model: it plays back the turns in each row's `replay` column, so this runs offline with no key.
# For a real one, set its key and run:  evalq run eval.yaml --model openai/gpt-6-luna
model: replay/recorded

dataset: tasks.jsonl
system: You work in a Linux shell. Write your answer, and nothing else, to /workspace/answer.txt. Then submit.

# With no `image`, the sandbox is bubblewrap over this machine's /usr. It has no network.
sandbox:
  files:
    /workspace/data.txt: "{{ row.data }}"

tools:
  bash:
    description: Runs a bash command and returns its output.
    schema:
      type: object
      properties:
        cmd: {type: string, description: The command to run.}
      required: [cmd]
    script: tools/bash.sh
    timeout: 60

limits: {turns: 20, time: 300}

scorers:
  # `clean` scores in a fresh sandbox that gets only the answer, so nothing else the agent did can sway it.
  correct:
    type: command
    where: clean
    carry: [/workspace/answer.txt]
    env: {TARGET: "{{ target }}"}
    run: test "$(cat /workspace/answer.txt)" = "$TARGET"
