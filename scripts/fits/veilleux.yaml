model:
  parameters:
    alpha: {guess: 2, min: 0}
    beta: {guess: 0.05, min: 0}
    gamma: {guess: 1, min: 0}
    delta: {guess: 0.01, min: 0}
  states:
    paramecium: {guess: 15, min: 0}
    didinium: {guess: 6, min: 0}
  equations:
    paramecium: (alpha - beta*didinium)*paramecium
    didinium: (delta*paramecium - gamma)*didinium
data: {path: veilleux/veilleux.csv, time: day, test: {last: 0.25}}
fit: {loss: log}
