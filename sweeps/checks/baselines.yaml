# PULSE against its paper's baselines (Tables 5, 9 and 11) on the black-box CIFAR-10 model.
# Every method gets the same small search, on validation data and one request.
name: check-baselines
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
  - random: 500
budgets: {quick: 3}
search: {trials: 8, requests: 1}
methods:
  pulse: {}
  bad-teacher: {}
  bad-teacher-alone: {use: bad-teacher, retain: 0}
  ssd: {alpha: {min: 1, max: 90, log: true}}
  emmn: {lr: {min: 1e-5, max: 1, log: true}}
  boundary-shrink: {lr: {min: 1e-6, max: 0.3, log: true}, epsilon: {min: 0.01, max: 1, log: true}}
  jit: {}
