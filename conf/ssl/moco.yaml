name: moco
