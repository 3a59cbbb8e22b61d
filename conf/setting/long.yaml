depth: 2  # hidden layers
width: 64
horizon: 100  # T: the step whose loss is predicted
window: 40  # s: the last step that a predictor sees
