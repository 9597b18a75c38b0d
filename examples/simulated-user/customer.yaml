# A second model plays a customer. The trial ends when the customer has no more to say, so there is no `submit`.
name: customer
model: openai/gpt-6-luna
system: You work at a shop's help desk. Cancel an order only when the customer has given its number.

dataset:
  - {input: I would like to cancel an order., order: "1042"}

user:
  model: openai/gpt-5.6-luna
  system: You want to cancel order {{ row.order }}. Give its number only when you are asked for it.
submit: false

tools:
  cancel_order:
    description: Cancels an order
    schema: {type: object, properties: {number: {type: string}}, required: [number]}
    run: echo "$EVALQ_ARG_number" >>cancelled.txt && echo cancelled

limits: {turns: 10}

scorers:
  cancelled:
    type: command
    env: {ORDER: "{{ row.order }}"}
    run: test "$(cat cancelled.txt)" = "$ORDER"
