model:
  parameters:
    k1: {guess: 0.05, min: 0}
    k2: {guess: 0.05, min: 0}
    k3: {guess: 0.05, min: 0}
    k4: {guess: 0.05, min: 0}
  states:
    x1: {guess: 5, min: 0}
    x2: {guess: 5, min: 0}
  networks:
    U: {outputs: 2, hidden: [8]}
  equations:
    x1: -k1*sqrt(x1) + k4*u + U(x1, x2)[0]
    x2: k2*sqrt(x1) - k3*sqrt(x2) + U(x1, x2)[1]
data:
  path: cascaded_tanks/estimation.csv
  inputs: {u: hold}
  observe: {y: "min(x2, 10)"}           # the sensor reads at most 10 V
  test: {path: cascaded_tanks/validation.csv, warmup: 50}
