# A projection attached after training, as in Table 7 of the PULSE paper, on the black-box CIFAR-10 model.
name: check-post-hoc
data: {name: cifar10}
model:
  backbone: resnet18
  weights: imagenet
  frozen: true
  image_size: 96
  neck: 256
  train: {epochs: 10, optimizer: adam, lr: 1e-3, batch_size: 256}
compare:
  model.projection: [{post_hoc: 0.01}, {post_hoc: 0.05}, none]
forget:
  - each_class: [airplane, cat, dog]
retrain: false
budgets: {quick: 3}
search: {trials: 8, requests: 1}
methods:
  alpha-085: {use: pulse, lr: 1e-2, epochs: 1, alpha: 0.85}
  pulse: {}
audits: []
