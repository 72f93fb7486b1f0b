model:
  parameters: {r: {guess: 0.8, min: 0}}
  states: {x: data}
  networks: {U: {hidden: [4]}}
  equations: {x: r*x - U(x)}
data:
  generate:
    model: {equations: {x: x - x^2}}
    times: {from: 0, to: 5, step: 0.25}
    trajectories: 8
    vary: {x: {uniform: [0.1, 2]}}
    noise: 0.01
