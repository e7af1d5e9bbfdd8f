name: cifar100
root: data
size: null
channels: 3
