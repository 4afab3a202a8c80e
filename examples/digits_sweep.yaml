# rainband sweep examples/digits_sweep.yaml
model: digits.py
epochs: 10
sweep:
  goal: {metric: accuracy, direction: max}
  space:
    solver.lr: [0.001, 0.003, 0.01, 0.03]
    params.width: [16, 64, 256]
