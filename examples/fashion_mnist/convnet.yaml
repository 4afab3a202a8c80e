# Aims for 0.916, the test accuracy of two convolutions in Fashion-MNIST's own benchmark table.
name: fashion-convnet
model: convnet.py
workers: 2
batch_size: 64
epochs: 8
solver: {type: sgd, lr: 0.05, momentum: 0.9, lr_policy: cosine}
