# The papers' protocol. They give no training recipe, so the epochs and batch size are ours.
name: paper
model: model=resnet18 batch_size=128 trainer.max_epochs=100
side: null
refit: exact
ols_steps: 1000
ablated: ${preset.six}
moco: {lr: 5.0e-4, epochs: 10}
ods_steps: 2355  # 10,000 images a corruption, in batches of 64
corrupted: {cifar10: data/CIFAR-10-C, cifar100: data/CIFAR-100-C}
