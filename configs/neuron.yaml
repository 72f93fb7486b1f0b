# A neuron whose conductances follow its calcium level, from 99,792 starts. Run with `ude attractors`.
model:
  states: {V: -50, n: 0, gCa: 1, gK: 3, Ca: 0, h: 0}
  define:
    Ica: gCa*(sigmoid((V + 1)/7.5) + 0.1)*(V - 100)
    low: sigmoid((20 - Ca)/5)
  equations:
    V: -0.5*(V + 50) - Ica - gK*n*(V + 70)
    n: (sigmoid((V - h - 10)/7.25) - n)*cosh((V - h - 10)/29)/3
    gCa: (3*low - gCa)/500
    gK: (6*sigmoid((Ca - 20)/5) - gK)/500
    Ca: 10*(-Ica - Ca)
    h: (20*low - h)/500
attractors:
  grid:
    V: {from: -75, to: 75, step: 15}
    n: {from: 0, to: 1, step: 0.2}
    gCa: {from: 0, to: 1.5, step: 0.3}
    gK: {from: 0, to: 3, step: 0.6}
    Ca: {from: 0, to: 300, step: 50}
    h: {from: 0, to: 20, step: 4}
  window: {from: 7000, to: 7150.1, step: 0.1}
  until: 10000
