name: program
dataset:
  - {id: shout, input: hello, target: [HELLO, HI]}
agent: {install: "true", run: tr "$FROM" A-Z, env: {FROM: a-z}}
scorers:
  exact: {type: exact}
