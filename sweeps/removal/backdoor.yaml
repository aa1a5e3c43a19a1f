# Plants a backdoor, and compares methods on removing it when all, half or a tenth of its rows have been found.
name: removal-backdoor
data:
  name: cifar10
  poison: {backdoor: airplane, rows: 500}
model: {backbone: small-cnn, projection: none}
forget:
  - {name: all listed, poisoned: 1.0}
  - {name: half listed, poisoned: 0.5}
  - {name: a tenth listed, poisoned: 0.1}
seeds: [0, 1]
retrain: {seeds: 1}
budgets: {quick: 3}
methods:
  fresh: {lr_scale: 1.0}
  potion-retrain: {}
  potion: {}
  random-labels: {lr: {values: [0.003, 0.01, 0.03]}}
  delete: {lr: {values: [0.0003, 0.001, 0.003, 0.01]}}
search: {objective: residual, requests: 1}
