# Forgetting with no learning: at a rate of 0, gradient ascent changes only the batch-norm statistics.
name: check-batch-norm
data: {name: cifar10}
model:
  backbone: small-cnn
  projection: none
  train: {epochs: 4}
forget:
  - classes: [truck]
retrain: false
budgets: {quick: 3}
search: none
methods:
  ga-bn-train: {use: ga, lr: 0, epochs: 1, bn: train}
  ga-bn-frozen: {use: ga, lr: 0, epochs: 1, bn: frozen}
