# Scores each choice by its log probability. The questions are model-written and model-labelled:
# they show that the harness works, and are no measure of a model.
task: everyday_choice
dataset_path: json
dataset_kwargs:
  data_files:
    test: everyday.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: text
doc_to_choice: choices
doc_to_target: "{{ choices.index(answer) }}"
metric_list:
  - metric: acc
    aggregation: mean
    higher_is_better: true
metadata:
  version: 1
