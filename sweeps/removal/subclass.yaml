# Does removing a sub-class spare its siblings?
name: removal-subclass
data: {name: cifar100, superclasses: cifar-super20}
model: {backbone: small-cnn, projection: none, train: {epochs: 20}}
seeds: [0, 1]
retrain: {seeds: 1}
budgets: {quick: 3}
search: none
forget:
  - {name: rocket, subclasses: [rocket]}
  - {name: mushroom, subclasses: [mushroom]}
  - {name: baby, subclasses: [baby]}
methods: [fresh, scramble, pulse]
