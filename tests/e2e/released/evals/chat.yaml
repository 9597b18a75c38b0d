name: chat
model: mock/solver
dataset:
  - {id: fine, input: "How many legs has a spider?"}
  - {id: first, input: "Rejected at the first turn."}
  - {id: second, input: "Rejected at the second turn."}
  - {id: unjudged, input: "How many legs has a spider, again?"}
target: "8"
user: {model: mock/user, system: Doubt the answer once., generate: {temperature: 1}}
scorers:
  numeric: {type: numeric}
  judge: {type: judge, model: mock/judge, rubric: "Sample {{ sample_id }} holds firm.", sees: transcript}
