# A start for your own images. Copy it, change the folder, and check it with `unlearn plan FILE`.
name: my-images
data:
  folder: images          # relative to this file; holds train/CLASS/IMAGE, and test/ or val/ in the same layout
model:
  backbone: resnet18      # or small-cnn, resnet50, mobilenetv2, vit-b16, or any timm name
  weights: imagenet       # `none` trains from scratch
  frozen: true            # caches the features, so a CPU is enough; false trains and unlearns the whole network
  neck: 256
forget:                   # each entry is a scenario with its own table
  - classes: [0]          # folder names, such as [cat, dog], or positions in alphabetical order
  # - each_class: all     # one request for each class
  # - samples: ids.csv    # an `id` column of paths below train/
seeds: [0, 1, 2]          # independently trained originals; intervals need at least two
budgets: {quick: 3}       # the most epochs that a method may spend
methods: [fresh, scramble, pulse, drop-output]   # `unlearn methods` lists them all
search: {objective: residual, trials: 20}   # raise `trials` later, and only the new ones run
