model:
  parameters:
    M: {guess: 100, min: 0}
    Fv: {guess: 200, min: 0}
    Fc: {guess: 20, min: 0}
    offset: {guess: -3}
  states: {qm: data, v: 0}
  networks:
    friction: {}
  equations:
    qm: v
    v: (35.15065188*vir - Fv*v - Fc*tanh(v/0.001) - offset - friction(v))/M
data:
  path: emps/estimation.csv
  inputs: {vir: hold}
  test: {path: emps/validation.csv}
