name: rotation
