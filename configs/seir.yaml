# The SEIR example of Rackauckas et al. (2020). A network learns how an epidemic's exposure falls as
# deaths rise, from daily values of E, I and R on days 0 to 21. S, N and D are never observed.
# Days 22 to 60 are the test. Then run `ude discover` on the result.
model:
  parameters:
    F: 10
    b0: 0.5944
    mu: 0.02
    sigma: 1/3
    gamma: 0.2
    d: 0.2
    lambda: 1/11.2
  states: {S: 0.9*14e6, E: 0, I: 0, R: 0, N: 14e6, D: 0}
  networks:
    # The forecast takes I far past its training values. Of tanh, softplus and no hidden layer, the
    # last has the least error on the held-out training days.
    X: {hidden: []}
  define:
    exposure: X(S/N, I, D/N)
  equations: &equations
    S: -b0*S*F/N - exposure - mu*S
    E: b0*S*F/N + exposure - (sigma + mu)*E
    I: sigma*E - (gamma + mu)*I
    R: gamma*I - mu*R
    N: -mu*N
    D: d*gamma*I - lambda*D
data:
  generate:
    model:
      define:
        exposure: b0*(1 - 0.4239)*(1 - D/N)^1117.3*S*I/N
      equations: *equations
    times: {from: 0, to: 60, step: 1}
  observe: {E: E, I: I, R: R}
  test: {last: 0.645}
