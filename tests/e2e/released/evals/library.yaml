order:
  description: Gives the state of an order.
  schema: {type: object, properties: {id: {type: integer}}, required: [id]}
  script: order.sh
