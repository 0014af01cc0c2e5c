# The same questions, with the model writing the next word itself.
task: everyday_answer
dataset_path: json
dataset_kwargs:
  data_files:
    test: everyday.jsonl
test_split: test
output_type: generate_until
doc_to_text: text
doc_to_target: answer
generation_kwargs:
  until: [".", ",", "\n"]
  max_gen_toks: 4
  temperature: 0
filter_list:
  - name: first-word
    filter:
      - function: regex
        regex_pattern: "([A-Za-z]+)"
      - function: take_first
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
    ignore_case: true
metadata:
  version: 1
