model:
  parameters:
    sigma: {guess: 5, min: 0}
    rho: {guess: 15, min: 0}
    beta: {guess: 1, min: 0}
  states: {x: {guess: -7}, y: {guess: 6}, z: {guess: 25}}
  equations:
    x: sigma*(y - x)
    y: x*(rho - z) - y
    z: x*y - beta*z
data:
  generate:
    model:
      parameters: {sigma: 10, rho: 28, beta: 8/3}
      states: {x: -8, y: 7, z: 27}
    times: {from: 0, to: 20, step: 0.05}
    noise: 2%
