# The data of configs/seir.yaml, with a network for all of the right-hand side.
model:
  states: {E: 0, I: 0, R: 0}
  networks:
    U: {outputs: 3, activation: softplus}  # it forecasts ten times better than with tanh
  equations:
    E: U(E, I, R)[0]
    I: U(E, I, R)[1]
    R: U(E, I, R)[2]
data:
  generate:
    model:
      parameters:
        {F: 10, b0: 0.5944, mu: 0.02, sigma: 1/3, gamma: 0.2, d: 0.2, lambda: 1/11.2}
      states: {S: 0.9*14e6, E: 0, I: 0, R: 0, N: 14e6, D: 0}
      define:
        exposure: b0*(1 - 0.4239)*(1 - D/N)^1117.3*S*I/N
      equations:
        S: -b0*S*F/N - exposure - mu*S
        E: b0*S*F/N + exposure - (sigma + mu)*E
        I: sigma*E - (gamma + mu)*I
        R: gamma*I - mu*R
        N: -mu*N
        D: d*gamma*I - lambda*D
    times: {from: 0, to: 60, step: 1}
  test: {last: 0.645}
