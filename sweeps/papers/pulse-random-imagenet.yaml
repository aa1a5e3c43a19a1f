# PULSE, Table 6: 500 random ImageNet-1k samples, on MobileNetV2.
# Add data.webdataset=PATH for tar shards, data.table=PATH for Parquet parts, or data.folder=PATH for
# train/WNID/ and val/WNID/. The model is used as it was published, so validation data is a tenth of the
# validation images, and nothing is retrained. The paper loads torchvision's weights; ours are timm's, which are
# the same only for resnet18. Our choices where it is silent: 5% of the training data fits the projection, and
# each method gets 10 trials within 3 epochs.
name: pulse-random-imagenet
data: {folder: data/imagenet}
model:
  backbone: mobilenetv2
  weights: imagenet
  train: none
  projection: {post_hoc: 0.05}
forget:
  - random: 500
seeds: [0, 1, 2]
retrain: false
budgets: {quick: 3}
methods:
  pulse: {alpha: {values: [0.8, 0.85, 0.9]}}
  bad-teacher: {bn: train}
  ssd: {}
search: {trials: 10, requests: 1}
