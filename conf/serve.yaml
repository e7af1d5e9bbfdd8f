# The keys of the model, the data and the method are adapt.yaml's. The limits and the checkpoints' pace come
# from `Settings` in ofu/drivers/server/settings.py. `--help` shows them all.
defaults:
  - serve_options
  - quiet_hydra
  - _self_
  - method: auto
  - ssl: none
  - ods: none
  - guard: null
  - data: null
  - model: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

host: 127.0.0.1
port: 8000
out: runs/served
resume: true
device: null
precision: null

stream:
  horizon: null
