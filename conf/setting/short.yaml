depth: 2  # hidden layers
width: 64
horizon: 25  # T: the step whose loss is predicted
window: 10  # s: the last step that a predictor sees
