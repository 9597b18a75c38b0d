# An image for each row, with a way out to the network. For a folder with a Dockerfile: build: "{{ row.folder }}"
# `replay` is not a model: it plays back the row's turns.
name: images
model: replay/recorded

dataset:
  - input: Which network interfaces does this machine have?
    image: evalq-test:latest
    replay: [{tool: bash, args: {cmd: ls /sys/class/net}}, {tool: submit}]

sandbox:
  image: "{{ row.image }}"
  network: public

tools:
  bash: {builtin: bash}

scorers:
  has_default_route: {type: command, where: live, run: 'cut -f 2 /proc/net/route | grep -qx 00000000'}
