# A second container on a private network. The agent reaches it by name, and a tool and the scorer run inside it.
# `replay` is not a model: it plays back the row's turns. evalq-test:latest is Debian with Python 3.
name: services
model: replay/recorded

dataset:
  - input: Connect to port 7000 of the host `counter` exactly once.
    replay:
      - {tool: bash, args: {cmd: cat </dev/tcp/counter/7000}}
      - {tool: visits}
      - {tool: submit}

sandbox:
  image: evalq-test:latest
  services:
    counter:
      build: counter
      healthcheck: {run: test -e /visits}

tools:
  bash: {builtin: bash}
  visits: {description: Counts the visits so far, schema: {type: object}, run: wc -l </visits, in: counter}

scorers:
  once: {type: command, where: live, in: counter, run: test "$(wc -l </visits)" = 1}
