name: wandb
project: ofu
entity: null
group: null       # a sweep's folder name when null
offline: false
artifacts: false  # upload checkpoints
