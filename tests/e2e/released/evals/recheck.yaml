name: recheck
model: mock/agent
dataset: [{id: done}, {id: scoring}, {id: midway}, {id: waiting}]
input: "Work on {{ sample_id }}."
scorers:
  sum: {type: command, value: stdout, run: cat sum}
  tree: {type: command, value: json, script: tree.sh}
  turns: {type: command, value: stdout, stdin: "{{ messages | selectattr('role', 'eq', 'assistant') | list | length }}", run: cat}
