# @package _global_
# Figure 14 (appendix D.10): pseudo-labels from five models that agree, between OLS-OFU and the true labels.
defaults:
  - common/ols

preset:
  name: ols_self_training
  trained_by: train_ensemble
  stem: ${models}/${dataset}-rotation
  ensemble: ["${preset.stem}-1", "${preset.stem}-2", "${preset.stem}-3", "${preset.stem}-4"]
  axes:
    shifts: [shift=sinusoidal]
    batches: ["stream.batch_size=10,50"]
    methods:
      - method=${size.ablated} ssl=none,rotation
      - method=self_training method.base=${size.ablated} ssl=rotation method.ensemble=\${preset.ensemble}
      - method=oracle_labels method.base=${size.ablated} ssl=none,rotation
      - method=auto
