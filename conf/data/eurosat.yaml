name: eurosat
root: data
size: null
channels: 3
