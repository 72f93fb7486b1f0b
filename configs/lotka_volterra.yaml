# The classic predator and prey equations, with no network.
# Data: Hudson's Bay Company pelts, from the PINTS package; see data/NOTICE.md.
model:
  parameters:
    alpha: {guess: 0.5, min: 0}
    beta: {guess: 0.05, min: 0}
    gamma: {guess: 0.8, min: 0}
    delta: {guess: 0.05, min: 0}
  states:
    hare: {guess: 30, min: 0}
    lynx: {guess: 4, min: 0}
  equations:
    hare: (alpha - beta*lynx)*hare
    lynx: (delta*hare - gamma)*lynx
data:
  path: data/hare_lynx.csv
  time: year
fit:
  loss: log
