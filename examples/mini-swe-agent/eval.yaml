# mini-swe-agent, installed when the image is built. The sandbox itself has no network.
name: mini-swe-agent
model: openai/gpt-6-luna

dataset:
  - {input: Write the sum of the numbers in numbers.txt to sum.txt., numbers: "19\n23\n", target: "42"}

sandbox:
  build: image
  files:
    numbers.txt: "{{ row.numbers }}"

agent:
  # `openai/` makes LiteLLM speak Chat Completions to the proxy. evalq keeps the limits, so the agent's own is off.
  run: >-
    python3 -m minisweagent --model "openai/$EVALQ_MODEL" --task "$(cat)"
    --yolo --exit-immediately --cost-limit 0 --output /tmp/trajectory.json
  env:
    MSWEA_CONFIGURED: "true"
    MSWEA_COST_TRACKING: ignore_errors
    LITELLM_LOCAL_MODEL_COST_MAP: "True"

limits: {turns: 30, time: 600}

scorers:
  correct:
    type: command
    where: clean
    carry: [sum.txt]
    env: {EXPECTED: "{{ target }}"}
    run: grep -qx "$EXPECTED" sum.txt
