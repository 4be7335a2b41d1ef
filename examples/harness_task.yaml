# A task for `alibi-lm harness` that needs no network: bits per byte on a text file, here from the checkout's root.
task: local_text
dataset_path: text
dataset_kwargs:
  data_files: {test: LICENSE}
  sample_by: document
test_split: test
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: text
metric_list:
  - {metric: bits_per_byte, aggregation: bits_per_byte, higher_is_better: false}
