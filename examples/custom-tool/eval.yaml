# Needs the binary in main.rs:  cargo run --example custom_tool -- run examples/custom-tool/eval.yaml
name: custom-tool

# `replay` is not a model. It plays back the turns in each row's `replay` column.
model: replay/recorded

dataset:
  - input: What do three pears cost? Answer with the number alone.
    target: "12"
    prices: {apple: 3, pear: 4}
    replay: [{tool: price, args: {item: pear}}, {say: "12", tool: submit}]
  # With no `prices`, the tool leaves itself out.
  - input: Guess what three pears cost. Answer with the number alone.
    target: "12"
    replay: [{tool: price, args: {item: pear}}, {say: "6", tool: submit}]

tools:
  price: {builtin: price_list}

scorers:
  close: {type: custom, name: closeness}
