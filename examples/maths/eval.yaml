# Word problems whose worked solutions end in `#### ANSWER`, as GSM8K's do. Each is asked three times.
name: maths
model: openai/gpt-6-luna

dataset: problems.jsonl
system: Work step by step, and end your reply with the answer as a number.
input: "{{ row.question }}"
target: "{{ row.solution | split('####') | last | trim }}"
epochs: 3

scorers:
  correct: {type: numeric}
