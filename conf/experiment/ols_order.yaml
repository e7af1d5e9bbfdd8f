# @package _global_
# Figure 10: predict first against update first.
defaults:
  - common/ols

preset:
  name: ols_order
  axes:
    methods: ["method=${size.ablated} ssl=none,rotation", method=auto]
    order: ["update_first=false,true"]
  compare:
    - [update_first=false, update_first=true]
