# Everything a run writes goes to `out`, so Hydra needs no folder or log of its own.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${out}
    subdir: .
  job:
    chdir: false
