# PULSE, Table 4: CIFAR-10 classes 0 to 3, one request after another, on ResNet-50.
# Its last two columns are latest_test_forget_acc and test_forget_acc.
# The paper gives pretrained backbones, Adam, batch 256, 10 epochs, three runs and α from 0.8 to 0.9.
# Our choices where it is silent: 224 pixels, a constant rate of 1e-4, no augmentation, a neck of 256 (the
# size of its Figure 2), and each method's other options tuned on validation data within 10 epochs.
name: pulse-sequence
data: {name: cifar10}
model:
  backbone: resnet50
  weights: imagenet
  image_size: 224
  neck: 256
  projection: joint
  train: {epochs: 10, optimizer: adam, lr: 1e-4, batch_size: 256, schedule: constant}
forget:
  - sequence: [airplane, automobile, bird, cat]
seeds: [0, 1, 2]
budgets: {optimum: 10}
methods:
  pulse: {alpha: {values: [0.8, 0.85, 0.9]}}
search: {trials: 30}
retrain: false
