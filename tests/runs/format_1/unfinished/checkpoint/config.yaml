model:
  parameters:
    c:
      guess: 0.5
      min: 0.0
  states:
    x:
      guess: 1.0
      per: id
    v: '0'
  networks:
    U:
      outputs: 1
      hidden:
      - 3
      activation: tanh
  equations:
    x: v
    v: -x + U(x) - c*v
data:
  generate:
    times:
      from: 0.0
      to: 10.0
      step: 0.5
    seed: 0
    vary:
      x:
        grid:
          from: 1.0
          to: 2.0
          step: 1.0
    model:
      parameters:
        c: 0.3
      states:
        x: '1'
        v: '0'
      equations:
        x: v
        v: -sin(x) - c*v
    noise: '0.01'
  time: t
  test:
    last: 0.25
    warmup: 0
fit:
  loss: scaled
  seed: 7
  starts: 1
solver:
  engine: auto
  precision: float64
  device: auto
