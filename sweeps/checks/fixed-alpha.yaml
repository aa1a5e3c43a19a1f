# PULSE at fixed values of α on the black-box CIFAR-10 model, and its confident projection used alone.
name: check-fixed-alpha
data: {name: cifar10}
model:
  backbone: resnet18
  weights: imagenet
  frozen: true
  image_size: 96
  neck: 256
  train: {epochs: 10, optimizer: adam, lr: 1e-3, batch_size: 256}
forget:
  - each_class: [airplane, cat, dog]
retrain: false
budgets: {quick: 3}
search: none
methods:
  alpha-095: {use: pulse, lr: 1e-2, epochs: 1, alpha: 0.95}
  alpha-090: {use: pulse, lr: 1e-2, epochs: 1, alpha: 0.9}
  alpha-085: {use: pulse, lr: 1e-2, epochs: 1, alpha: 0.85}
  alpha-080: {use: pulse, lr: 1e-2, epochs: 1, alpha: 0.8}
  confident-alone: {use: "pulse_variants:ConfidentAlone", lr: 1e-2, epochs: 1}
