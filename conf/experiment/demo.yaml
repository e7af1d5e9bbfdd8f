# @package _global_
# What `make demo` runs: the main methods on a drifting class mix, over clean images and over foggy ones.
# The fog is light, since the demo's briefly trained model is at chance from severity 3 on.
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
    images: [corruption=none, corruption=fog corruption.severity=1]
    methods: ["method=oracle,fth,ftfwh,rogd,uogd,atlas,flhftl,auto", method=flhftl ssl=rotation]
