# A study with the code in my_extensions.py, for data whose tasks are single labels:
#   mlflow run . -e tune -P config=experiments/extensions/study.yaml -P data=labels.csv
# To resume it, add -P resume=RUN_ID to the same command.
loss:
  path: my_extensions:PolyLoss
  args: {epsilon: 2.0}
metrics:
  - path: my_extensions:compute_worst_recall
    name: worst_recall
  - sklearn.metrics:cohen_kappa_score
score: cohen_kappa_score
callbacks: [my_extensions:WeightNormLogger]
sampler:
  path: my_extensions:LocalSampler
  args: {spread: 0.3}
