# @package _global_
# What the experiments of the OLS-OFU paper share.
defaults:
  - adapt

tau: 100
refit: ${size.refit}
stream:
  steps: ${size.ols_steps}
ssl:
  lr: ${oc.select:size.${ssl.name}.lr,null}
  epochs: ${oc.select:size.${ssl.name}.epochs,null}

preset:
  trained_by: train_ols
  six: fth,ftfwh,rogd,uogd,atlas,flhftl
  clean: corruption=none
  mild:
    noise: corruption=gaussian_noise corruption.parameters=0.03
    fog: corruption=fog corruption.severity=3
    pixelate: corruption=pixelate corruption.severity=4
  clean_and_mild: ["${preset.clean}", "${preset.mild.noise}", "${preset.mild.fog}", "${preset.mild.pixelate}"]
  axes:
    shifts: ["shift=sinusoidal,bernoulli"]
    corruptions: ["${preset.clean}"]
