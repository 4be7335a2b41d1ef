"""From a checkpoint and a stream of tokens to perplexities, tables and plots."""
