# @package _global_
defaults:
  - sweep

out: ${models}
trained_with: ${ssl.name}
data:
  size: ${size.side}

preset:
  program: train
  folder: ${data.name}-${trained_with}-${seed}
  axes:
    size: ["${size.model}"]
