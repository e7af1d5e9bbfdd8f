# The groups method, shift and corruption, and the keys ssl.*, ods.*, guard.* and trainer.*, are made from
# the code's own parameters, so each default is written once. `--help` shows them all.
defaults:
  - adapt_options
  - quiet_hydra
  - _self_
  - method: auto
  - ssl: none
  - ods: none
  - guard: null   # true or false; null leaves it to the method
  - shift: sinusoidal
  - corruption: none
  - data: null    # null: the checkpoint's data and split
  - model: null   # set this to adapt a model that was not trained by ofu
  - logger: csv
  - optional experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

ckpt: runs/train/model.ckpt
out: runs/adapt     # left at this default, a taken folder gives way to runs/adapt-2 and so on
seed: 0
resume: false
overwrite: false
export: null        # write the adapted model's plain weights to this file
update_first: false # learn from a batch before predicting it
score_source: true  # also score the frozen model, which costs a pass where the method changes the network

stream:
  path: null        # a folder of images to read in name order, in place of a simulated stream
  steps: null       # 1,000 simulated batches, or the whole folder
  batch_size: 10
  horizon: null     # T, the pace of the shift and the step sizes; null: steps, or 1,000 for a folder
  reset: false      # start the method anew at each corruption
  split: test       # val draws the stream from the validation images, for tuning

data:
  name: null
  root: null
  size: null
  channels: 3

model:
  name: null          # also timm/<name>, torchvision/<name> or package.module:factory
  weights: null
  args: {}
  iabn: false
  mean: null
  std: null
  size: null          # a side or [height,width]; null: the size of the data
  crop: 1.0           # the central share of each image that is kept
  classes: null       # a list, a text file with one a line, or a count; null: the data's folder names
  head: null
  source_prior: null

hydra:
  help:
    header: Adapt a classifier to a stream, with no labels. Give settings as key=value.
