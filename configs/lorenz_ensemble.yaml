# 10,000 trajectories of the Lorenz system with an untrained network in it. Run with `ude simulate`.
model:
  parameters: {p1: 10, p2: 28, p3: 8/3}
  states: {x: 1, y: 0, z: 0}
  networks:
    U: {outputs: 3, hidden: [32], activation: tanh}
  equations:
    x: p1*(y - U(x, y, z)[0])
    y: x*(p2 - z) - y
    z: x*y - p3*z
simulate:
  times: {from: 0, to: 100, step: 1}
  trajectories: 10000
  vary:
    p1: {uniform: [0, 10]}
    p2: {uniform: [0, 28]}
    p3: {uniform: [0, 8/3]}
solver:
  method: tsit5
  precision: float32
  rtol: 1e-3
  atol: 1e-6
