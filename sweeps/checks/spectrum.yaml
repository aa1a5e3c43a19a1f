# The projection's eigenvalues and the embedding of the forgotten class at α 0.8, as in Figures 1 and 2 of the
# PULSE paper, on the black-box CIFAR-10 model. The report draws both.
name: check-spectrum
data: {name: cifar10}
model:
  backbone: resnet18
  weights: imagenet
  frozen: true
  image_size: 96
  neck: 256
  train: {epochs: 10, optimizer: adam, lr: 1e-3, batch_size: 256}
forget:
  - classes: [airplane]
  - classes: [cat]
  - classes: [dog]
retrain: false
budgets: {quick: 3}
search: none
methods:
  pulse: {lr: 1e-2, epochs: 1, alpha: 0.8}
