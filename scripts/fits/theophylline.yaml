model:
  parameters:
    ka: {guess: 1.5, min: 0}
    ke: {guess: 0.08, min: 0}
    V: {guess: 0.48, min: 0}
  states: {gut: Dose, conc: 0}
  equations:
    gut: -ka*gut
    conc: ka*gut/V - ke*conc
data: {path: Theoph.csv, time: Time, id: Subject}
