# @package _global_
# Tables 2 and 3, and the table by corruption. The row "ODS" is NOTE with ods=do.
defaults:
  - common/ods

preset:
  name: ods_main
  axes:
    data: ["dataset=cifar10,cifar100"]
    methods:
      - method=source,bn,tent,eata,cotta,auto
      - method=lame method.norm=batch
      - ${preset.note} ods=none,do
  compare:
    - [ods=none, ods=do]
