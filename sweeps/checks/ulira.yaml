# The default membership attack beside U-LiRA with 64 shadow models, over a range of untuned methods.
name: check-ulira
data: {name: cifar10}
model:
  backbone: resnet18
  weights: imagenet
  frozen: true
  image_size: 64
  neck: 256
  train: {epochs: 10, optimizer: adam, lr: 1e-3, batch_size: 256}
forget: [{memorised: 500}]
budgets: {quick: 3}
search: none
methods:
  ftr-gentle: {use: ftr, lr: 0.01, epochs: 1, retain: 1.0}
  ftr-firm: {use: ftr, optimizer: adam, lr: 0.002, epochs: 2, retain: 1.0}
  ftr-hard: {use: ftr, optimizer: adam, lr: 0.01, epochs: 2, retain: 1.0}
  lspr: {optimizer: adam, lr: 0.003, epochs: 2, retain: 1.0}
  ga-gentle: {use: ga, lr: 0.003}
  ga-firm: {use: ga, optimizer: adam, lr: 0.0002}
  neggrad-plus: {epochs: 1}
  random-labels: {epochs: 2}
  bad-teacher: {lr: 0.001}
  pulse-last-layer: {level: 0.4}
audits: [recovery, ulira]
