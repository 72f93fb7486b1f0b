# A and B turn into each other. The data are generated: k1 = 1.3, k2 = 0.4, noise of sd 0.02.
format_version: 2.0.0
model_files:
  conversion: {location: model.xml, language: sbml}
parameter_files: [parameters.tsv]
condition_files: [conditions.tsv]
experiment_files: [experiments.tsv]
observable_files: [observables.tsv]
measurement_files: [measurements.tsv]
