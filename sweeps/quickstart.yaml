# The demo: two methods make a network forget a handwritten digit, and the audit tells hiding from removing.
# It downloads nothing.
name: quickstart
data: {name: digits}
model:
  backbone: small-cnn
  train: {epochs: 20}
forget:
  - each_class: [3, 5, 8]
seeds: [0, 1]
budgets: {quick: 3}
methods: [pulse, fresh]
search: {objective: residual, trials: 8}
