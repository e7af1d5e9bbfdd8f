# @package _global_
# What `make demo` runs: the main methods on a drifting class mix, over clean images and over foggy ones.
defaults:
  - common/sweep

out: runs/demo/streams
stream:
  steps: 300
trainer:
  enable_progress_bar: false

preset:
  program: adapt
  axes:
    images: [corruption=none, corruption=fog corruption.severity=3]
    methods: ["method=oracle,fth,ftfwh,rogd,uogd,atlas,flhftl,auto", method=flhftl ssl=rotation]
