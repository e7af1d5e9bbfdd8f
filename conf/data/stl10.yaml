name: stl10
root: data
size: null
channels: 3
