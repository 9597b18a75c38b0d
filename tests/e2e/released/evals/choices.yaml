name: choices
model: mock/solver
dataset:
  - {id: red, input: "Which planet is red?", choices: [Mars, Venus], target: Mars}
  - {id: rings, input: "Which planet has rings?", choices: [Mars, Saturn], target: Saturn}
  - {id: hot, input: "Which planet is hotter?", choices: [Mars, Venus], target: Venus}
  - {id: big, input: "Which planet is bigger?", choices: [Mars, Saturn], target: Saturn}
fewshot: [{input: "Which planet is ours?", choices: [Earth, Mars], target: Earth}]
shuffle: 3
budget: {tokens: 1}
scorers:
  choice: {type: choice}
