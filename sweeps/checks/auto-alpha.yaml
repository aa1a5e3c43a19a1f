# PULSE with `alpha: auto` on the black-box CIFAR-10 model: each class alone, then four in sequence.
name: check-auto-alpha
data: {name: cifar10}
model:
  backbone: resnet18
  weights: imagenet
  frozen: true
  image_size: 96
  neck: 256
  train: {epochs: 10, optimizer: adam, lr: 1e-3, batch_size: 256}
forget:
  - each_class: all
  - sequence: [airplane, automobile, bird, cat]
retrain: false
budgets: {quick: 3}
search: none
methods:
  pulse: {lr: 1e-3, epochs: 1, alpha: auto}
rules:
  - {when: {scenario: sequence}, set: {methods.pulse.epochs: 2}}
