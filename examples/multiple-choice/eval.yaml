# The options are shuffled and lettered, and the target follows the right one.
name: multiple-choice
model: openai/gpt-6-luna

dataset: questions.jsonl
input: "{{ row.question }}"
choices: "{{ row.options }}"
target: "{{ row.answer }}"
shuffle: true
group_by: row.subject

scorers:
  correct: {type: choice}
