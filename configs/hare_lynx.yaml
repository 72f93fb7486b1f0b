# Hares breed and lynx die at rates to be estimated. A network learns how the two interact.
# Data: Hudson's Bay Company pelts, from the PINTS package; see data/NOTICE.md.
model:
  parameters:
    alpha: {guess: 0.5, min: 0}
    gamma: {guess: 0.8, min: 0}
  states:
    hare: {guess: 30, min: 0}
    lynx: {guess: 4, min: 0}
  networks:
    U: {outputs: 2, hidden: [16], activation: tanh}
  equations:
    hare: alpha*hare + U(hare, lynx)[0]
    lynx: -gamma*lynx + U(hare, lynx)[1]
data:
  path: data/hare_lynx.csv
  time: year
fit:
  loss: log
