# Which untuned method removes the samples that a whole network knows by heart?
name: removal-samples
data: {name: cifar10}
model: {backbone: small-cnn, projection: none, train: {epochs: 20}}
seeds: [0, 1]
retrain: {seeds: 1}
budgets: {quick: 3}
search: none
forget:
  - {name: "500", memorised: 500}
  - {name: "200", memorised: 200}
  - {name: "1000", memorised: 1000}
methods: [fresh, scramble]
