model:
  parameters:
    alpha: {guess: 0.54, min: 0}
    beta: {guess: 0.027, min: 0}
    gamma: {guess: 0.8, min: 0}
    delta: {guess: 0.024, min: 0}
  states:
    hare: {guess: 30, min: 0}
    lynx: {guess: 4, min: 0}
  equations:
    hare: (alpha - beta*lynx)*hare
    lynx: (delta*hare - gamma)*lynx
data: {path: lynx_hare/lynx_hare.csv, time: year}
fit: {loss: log}
