model:
  parameters:
    k1: {guess: 5.9e-5, min: 0}
    k2: {guess: 3.0e-5, min: 0}
    k3: {guess: 2.0e-5, min: 0}
    k4: {guess: 2.7e-4, min: 0}
    k5: {guess: 4.0e-5, min: 0}
  states: {alpha_pinene: 100, dipentene: 0, alloocimene: 0, pyronene: 0, dimer: 0}
  equations:
    alpha_pinene: -(k1 + k2)*alpha_pinene
    dipentene: k1*alpha_pinene
    alloocimene: k2*alpha_pinene - (k3 + k4)*alloocimene + k5*dimer
    pyronene: k3*alloocimene
    dimer: k4*alloocimene - k5*dimer
data: {path: alpha_pinene/alpha_pinene.csv, start: 0}
fit: {loss: squares}
