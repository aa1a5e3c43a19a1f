# What forgetting `rocket` does to the other vehicles of its super-class, on the black-box Super20 model.
name: check-subclass
data: {name: cifar100, superclasses: cifar-super20}
model:
  backbone: resnet18
  weights: imagenet
  frozen: true
  image_size: 96
  neck: 256
  train: {epochs: 10, optimizer: adam, lr: 1e-3, batch_size: 256}
forget:
  - subclasses: [rocket]
budgets: {five: 5}
search: {trials: 8}
methods:
  pulse-fixed: {use: pulse, lr: 1e-3, epochs: 5, alpha: 0.65}
  pulse: {}
  bad-teacher: {}
