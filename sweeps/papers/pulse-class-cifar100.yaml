# PULSE, Table 1: one CIFAR-100 class, on three backbones.
# The table names no class; aquarium_fish is the example that the paper gives for its similar-class metric.
# The paper gives pretrained backbones, Adam, batch 256, 10 epochs, three runs and α from 0.8 to 0.9.
# Our choices where it is silent: 224 pixels, a constant rate of 1e-4, no augmentation, a neck of 256 (the
# size of its Figure 2), and each method's other options tuned on validation data within 10 epochs.
name: pulse-class-cifar100
data: {name: cifar100}
model:
  weights: imagenet
  image_size: 224
  neck: 256
  projection: joint
  train: {epochs: 10, optimizer: adam, lr: 1e-4, batch_size: 256, schedule: constant}
compare:
  model.backbone: [mobilenetv2, resnet50, vit-b16]
forget:
  - classes: [aquarium_fish]
seeds: [0, 1, 2]
budgets: {optimum: 10}
methods:
  pulse: {alpha: {values: [0.8, 0.85, 0.9]}}
  bad-teacher: {bn: train}
  bad-teacher-alone: {use: bad-teacher, retain: 0, bn: train}
  ssd: {}
search: {trials: 30}
