# agent.py replaces the built-in loop. It has no network and no key, and reaches the model through evalq's proxy.
name: command-line-agent
model: openai/gpt-6-luna

dataset:
  - {input: Write the sum of the numbers in numbers.txt to sum.txt., numbers: "19\n23\n", target: "42"}

sandbox:
  files:
    /opt/agent.py: {path: agent.py}
    numbers.txt: "{{ row.numbers }}"

agent:
  install: python3 --version
  run: python3 /opt/agent.py

limits: {turns: 5, time: 300}

scorers:
  correct:
    type: command
    where: clean
    carry: [sum.txt]
    env: {EXPECTED: "{{ target }}"}
    run: grep -qx "$EXPECTED" sum.txt
