# CIFAR-10 behind a frozen ImageNet ResNet-18, as with a vendor's encoder: only the neck, the projection
# and the head can change. It downloads CIFAR-10 and the weights; for your own copy, add data.folder=PATH.
name: cifar10-black-box
data: {name: cifar10}
model:
  backbone: resnet18
  weights: imagenet
  frozen: true
  image_size: 96
  neck: 256
  projection: joint
  head: sfx-ce
  train: {epochs: 10, optimizer: adam, lr: 1e-3, batch_size: 256}
forget:
  - {each_class: all}
  - {classes: [cat, dog]}
seeds: [0, 1, 2]
budgets: {quick: 3, optimum: 20}
methods:
  pulse: {}
  ga: {lr: {min: 1e-5, max: 1e-1, log: true}, batch_size: 128}
search: {trials: 30, sampler: tpe, seed: 0, requests: 3}
