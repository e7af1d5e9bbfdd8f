name: fashion_mini
root: data
size: null
channels: 1
