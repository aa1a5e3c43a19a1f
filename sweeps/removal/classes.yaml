# Which untuned method removes a class from a whole network, and at what cost?
name: removal-classes
data: {name: cifar10}
model: {backbone: small-cnn, projection: none, train: {epochs: 20}}
seeds: [0, 1]
retrain: {seeds: 1}
budgets: {quick: 3}
search: none
forget:
  - each_class: [truck, cat, bird]
methods: [fresh, scramble, drop-output]
