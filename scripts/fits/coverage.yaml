model:
  parameters:
    alpha: {guess: 1, min: 0}
    beta: {guess: 0.05, min: 0}
    gamma: {guess: 1, min: 0}
    delta: {guess: 0.05, min: 0}
  states:
    hare: {guess: 30, min: 0}
    lynx: {guess: 4, min: 0}
  equations:
    hare: (alpha - beta*lynx)*hare
    lynx: (delta*hare - gamma)*lynx
data:
  generate:
    model:
      parameters: {alpha: 0.55, beta: 0.028, gamma: 0.8, delta: 0.024}
      states: {hare: 34, lynx: 6}
    times: {from: 0, to: 20, step: 1}
    noise: 10%
