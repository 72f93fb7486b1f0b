# A pendulum of unknown length, of which only the angle is measured. A network learns its friction.
# The data are generated; see data/NOTICE.md.
model:
  parameters:
    L: {guess: 1, min: 0}
  states:
    angle: {guess: 2}
    speed: 0
  networks:
    friction: {}
  equations:
    angle: speed
    speed: -9.81/L*sin(angle) - friction(speed)
data:
  path: data/pendulum.csv
  time: time
  test: {last: 0.4}
