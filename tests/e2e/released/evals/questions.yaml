name: questions
model: mock/solver
params: {tone: brief}
system: "Be {{ params.tone }}."
generate: {temperature: 0}
dataset:
  - {id: spider, question: "How many legs has a spider?", answer: "8", topic: animals, book: one}
  - {id: bee, question: "How many wings has a bee?", answer: "4", topic: animals, book: two}
  - {id: cube, question: "How many faces has a cube?", answer: "6", topic: shapes, book: two}
input:
  - role: user
    content:
      - text: "{{ row.question }} Try {{ epoch }}."
      - image: data:image/gif;base64,R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7
target: "{{ row.answer }}"
epochs: 2
reduce: pass_at_2
group_by: row.topic
cluster_by: row.book
require: {max_errored: 1, exact: {min: 0.9}}
scorers:
  exact: {type: exact}
  includes: {type: includes}
  numeric: {type: numeric}
  regex: {type: regex, pattern: '(\d+)', ignore_case: false}
  f1: {type: f1}
  json: {type: json, schema: {type: integer}}
  judge: {type: judge, model: mock/judge, rubric: "The {{ sample_id }} is counted right."}
