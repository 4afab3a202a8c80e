# Aims for 0.883, the MLP's test accuracy in Fashion-MNIST's own benchmark table.
name: fashion-mlp
model: mlp.py
params:
  widths: [256, 128]
workers: 2
batch_size: 64
epochs: 10
solver: {type: sgd, lr: 0.05, momentum: 0.9, lr_policy: cosine}
