# `ude train petab/problem.yaml` is the same; a config can also hold `fit` and `solver`.
petab: petab/problem.yaml
