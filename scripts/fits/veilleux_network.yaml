model:
  parameters:
    r: {guess: 2, min: 0}
    K: {guess: 400, min: 0}
    e: {guess: 0.5, min: 0}
    m: {guess: 1, min: 0}
  states:
    paramecium: {guess: 15, min: 0}
    didinium: {guess: 6, min: 0}
  networks:
    response: {min: 0, zero_at_zero: true}
  define:
    eaten: response(paramecium)*didinium
  equations:
    paramecium: r*paramecium*(1 - paramecium/K) - eaten
    didinium: e*eaten - m*didinium
data: {path: veilleux/veilleux.csv, time: day, test: {last: 0.25}}
fit: {loss: log}
