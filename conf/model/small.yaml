name: small
width: null  # channels in the first layer
