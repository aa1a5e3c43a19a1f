# PULSE, Table 10: the projection's width at α 0.85, on CIFAR-10 and ResNet-50.
# The table names no class, so we take dog. The neck sets the width.
# The paper gives pretrained backbones, Adam, batch 256, 10 epochs, three runs and α from 0.8 to 0.9.
# Our choices where it is silent: 224 pixels, a constant rate of 1e-4, no augmentation, and each
# method's other options tuned on validation data within 10 epochs.
name: pulse-width
data: {name: cifar10}
model:
  backbone: resnet50
  weights: imagenet
  image_size: 224
  projection: joint
  train: {epochs: 10, optimizer: adam, lr: 1e-4, batch_size: 256, schedule: constant}
compare:
  model.neck: [64, 128, 256, 512, 1024]
forget:
  - classes: [dog]
seeds: [0, 1, 2]
budgets: {optimum: 10}
methods:
  pulse: {alpha: 0.85}
search: {trials: 30}
retrain: false
