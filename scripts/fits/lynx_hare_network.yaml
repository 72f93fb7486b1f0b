model:
  parameters:
    alpha: {guess: 0.5, min: 0}
    gamma: {guess: 0.8, min: 0}
  states:
    hare: {guess: 30, min: 0}
    lynx: {guess: 4, min: 0}
  networks:
    U: {outputs: 2}
  equations:
    hare: alpha*hare + U(hare, lynx)[0]
    lynx: -gamma*lynx + U(hare, lynx)[1]
data: {path: lynx_hare/lynx_hare.csv, time: year, test: {last: 0.25}}
fit: {loss: log}
