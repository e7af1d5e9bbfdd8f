name: fashion_mnist
root: data
size: null
channels: 1
