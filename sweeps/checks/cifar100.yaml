# PULSE on the black-box CIFAR-100 model: the first ten classes alone, all at once, and in sequence.
name: check-cifar100
data: {name: cifar100}
model:
  backbone: resnet18
  weights: imagenet
  frozen: true
  image_size: 96
  neck: 256
  train: {epochs: 10, optimizer: adam, lr: 1e-3, batch_size: 256}
forget:
  - each_class: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
  - classes: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
  - sequence: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
retrain: false
budgets: {five: 5}
search: none
methods:
  pulse: {lr: 1e-3, epochs: 5, alpha: auto}
rules:
  - {when: {scenario: [classes, sequence]}, set: {methods.pulse.alpha: 0.7}}
