# @package _global_
# What `make demo` runs: the default method, a label-shift method and a test-time method, on three streams.
# Each of the last two is harmed by the kind of shift that it was not made for. The fog is light, since the
# demo's briefly trained model is at chance from severity 3 on.
defaults:
  - common/sweep

out: runs/demo/streams
stream:
  steps: 100
  batch_size: 32
trainer:
  enable_progress_bar: false

preset:
  program: adapt
  axes:
    streams:
      - shift=dirichlet corruption=none
      - shift=none corruption=fog corruption.severity=1
      - shift=dirichlet corruption=fog corruption.severity=1
    methods: ["method=auto,flhftl,tent"]
