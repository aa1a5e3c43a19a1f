# The projection's width at α 0.85, as in Table 10 of the PULSE paper, on the black-box CIFAR-10 model.
name: check-width
data: {name: cifar10}
model:
  backbone: resnet18
  weights: imagenet
  frozen: true
  image_size: 96
  train: {epochs: 10, optimizer: adam, lr: 1e-3, batch_size: 256}
compare:
  model.neck: [64, 128, 256, 512]
forget:
  - each_class: [airplane, cat, dog]
retrain: false
budgets: {quick: 3}
search: none
methods:
  pulse: {lr: 1e-2, epochs: 1, alpha: 0.85}
audits: []
