model:
  parameters:
    r1: {guess: 1, min: 0}
    r2: {guess: 1, min: 0}
    K1: {guess: 200, min: 0}
    K2: {guess: 200, min: 0}
    a12: {guess: 1, min: 0}
    a21: {guess: 1, min: 0}
  states: {caudatum: data, aurelia: data}
  equations:
    caudatum: r1*caudatum*(1 - (caudatum + a12*aurelia)/K1)
    aurelia: r2*aurelia*(1 - (aurelia + a21*caudatum)/K2)
data: {path: gause/competition.csv, time: day, id: treatment}
fit: {loss: squares}
