# For two cores: a small network, the fast refit, shorter streams, and one method in the ablations.
name: small
model: model=small model.width=32 batch_size=128 trainer.max_epochs=20
side: 32
refit: fast
ols_steps: 500
ablated: flhftl
ods_steps: 150  # 640 images a corruption
