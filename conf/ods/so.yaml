name: so
