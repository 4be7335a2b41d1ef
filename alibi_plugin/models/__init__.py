"""The fairseq adapter: flags, architectures and the criterion. Importing this registers them with fairseq."""
