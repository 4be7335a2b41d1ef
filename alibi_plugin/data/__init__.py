"""From documents to a corpus in fairseq's formats, and reading one. It needs neither torch nor fairseq."""
