# A network stands in for x in the first Lorenz equation, and learns it from 10,000 short
# trajectories of the true system. Each trajectory has its own known p1, p2 and p3.
model:
  parameters: {p1: 10, p2: 28, p3: 8/3}
  states: {x: data, y: data, z: data}
  networks:
    U: {outputs: 3, hidden: [32], activation: tanh}
  equations:
    x: p1*(y - U(x, y, z)[0])
    y: x*(p2 - z) - y
    z: x*y - p3*z
data:
  generate:
    model:
      equations:
        x: p1*(y - x)
        y: x*(p2 - z) - y
        z: x*y - p3*z
    times: {from: 0, to: 1, step: 0.1}
    trajectories: 10000
    vary:
      x: {uniform: [-15, 15]}
      y: {uniform: [-20, 20]}
      z: {uniform: [5, 40]}
      p1: {uniform: [8, 12]}
      p2: {uniform: [22.4, 33.6]}
      p3: {uniform: [0.8*8/3, 1.2*8/3]}
solver:
  method: tsit5
  precision: float32
