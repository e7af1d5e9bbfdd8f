defaults:
  - train_options  # fit.*, ssl.* and trainer.*, with the defaults that the code gives them
  - quiet_hydra
  - _self_
  - data: fashion_mini
  - model: small
  - ssl: rotation
  - logger: csv
  - optional experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

out: runs/train
seed: 0
resume: false
overwrite: false
batch_size: 64
calibration: bias  # bias (temperature and class biases), temperature or none
split_seed: 0

model:
  args: {}       # more arguments for the architecture, such as +model.args.pretrained=true
  weights: null  # start from this file
  mean: null     # input normalisation; null measures it on the training set
  std: null
  iabn: false    # train with NOTE's instance-aware BatchNorm

trainer:
  max_epochs: 8
