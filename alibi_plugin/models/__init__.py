"""The fairseq adapter: flags, architectures and the criterion. Importing `model` registers them with fairseq."""
