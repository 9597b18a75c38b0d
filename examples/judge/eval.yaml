# Open questions, which a second model marks against a reference answer.
name: judge
model: openai/gpt-6-luna

dataset: questions.csv
system: Answer in at most three sentences.
input: "{{ row.question }}"
target: "{{ row.reference }}"

scorers:
  correct:
    type: judge
    model: openai/gpt-6.2-sol
    rubric: The answer gives the same cause as the reference answer and does not contradict it. Wording does not matter.
