depth: 2  # hidden layers
width: 96
horizon: 50  # T: the step whose loss is predicted
window: 20  # s: the last step that a predictor sees
