model:
  parameters:                           # both per kg
    CL: {guess: 0.01, min: 0, pool: true}
    V: {guess: 2, min: 0, pool: true}
    low_apgar: {guess: 1, min: 0}
  states: {A: 0}
  define:
    volume: V*Wt*where(Apgar < 5, low_apgar, 1)
  equations:
    A: -CL*Wt/volume*A
data:
  path: Phenobarb.csv
  time: time
  id: Subject
  doses: {dose: A}
  observe: {conc: A/volume}
fit: {loss: lognormal}
