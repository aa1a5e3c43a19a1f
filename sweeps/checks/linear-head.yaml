# PULSE on a plain linear head that was trained with no neck and no projection, from 200 forget images.
name: check-linear-head
data: {name: cifar10}
model:
  backbone: resnet18
  weights: imagenet
  frozen: true
  image_size: 96
  projection: none
  train: {epochs: 10, optimizer: adam, lr: 1e-3, batch_size: 256}
forget:
  - each_class: all
retrain: false
budgets: {optimum: 20}
search: none
methods:
  pulse-200: {use: "pulse_variants:FewImages", images: 200, lr: 1e-4, epochs: 20, alpha: auto}
