name: do
