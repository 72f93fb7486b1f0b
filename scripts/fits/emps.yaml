model:
  parameters:
    M: {guess: 100, min: 0}
    Fv: {guess: 200, min: 0}
  states: {qm: data, v: 0}
  networks:
    friction: {hidden: [8]}
  equations:
    qm: v
    v: (35.15065188*vir - Fv*v - friction(v))/M
data:
  path: emps/estimation.csv
  inputs: {vir: hold}
  test: {path: emps/validation.csv}
