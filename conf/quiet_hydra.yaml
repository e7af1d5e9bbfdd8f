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
  help:
    footer: A null leaves the choice to the code, as the docs describe. --hydra-help covers sweeps and launchers.
