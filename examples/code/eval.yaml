# The model writes a Python function, which is tested in a sandbox with no network. The worker needs python3.
name: code
model: openai/gpt-6-luna

dataset: functions.jsonl
id: "{{ row.name }}"
input: "Write the Python function `{{ row.name }}{{ row.parameters }}`, which {{ row.task }}. Reply with one code block."

scorers:
  passes: {type: command, script: check.py, timeout: 20}
